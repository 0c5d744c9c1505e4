"""Start a coding agent on a model."""
