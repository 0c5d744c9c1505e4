"""How getting a model fails."""


class ModelError(Exception):
    """A model cannot be had. The message is one line with the cause and the fix."""
