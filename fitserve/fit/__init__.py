"""Decide what to load. Pure: no I/O and no engine."""
