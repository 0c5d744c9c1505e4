"""The commands, in one module for each group. A command parses, calls and prints."""
