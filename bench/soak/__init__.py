"""Real servers under overload: the soak, which adds faults, and the check that the host's cost scales."""
