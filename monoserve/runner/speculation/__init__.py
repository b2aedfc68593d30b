"""What makes drafts on the device. `Step` checks them, and the scheduler says how many."""
