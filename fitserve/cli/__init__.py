"""The commands, and the wiring between the other packages."""
