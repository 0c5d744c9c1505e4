"""Decide what to load, and what to do after a failure. Nothing here does I/O or touches the engine."""
