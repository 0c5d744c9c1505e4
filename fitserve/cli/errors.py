"""How a command refuses."""


class CommandError(Exception):
    """Shown as one line, with no traceback. The message names the cause and the fix."""
