"""The client of a running server: finding it, calling it, and running a coding agent on it."""
