"""Read an engine's log and name why it failed. Pure: no I/O."""
