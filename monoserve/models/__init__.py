"""From the files of a checkpoint to a forward pass."""
