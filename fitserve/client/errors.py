class LaunchError(Exception):
    """Names the cause and the fix."""


class TooLongError(LaunchError):
    """The prompt does not fit the context."""


class NoSuchModelError(LaunchError):
    """The server has no model of that name."""


class KeyRefusedError(LaunchError):
    """A key is missing or wrong."""


class NoServerError(LaunchError):
    """Nothing answers at the address. The fix depends on where the address came from, so the caller adds it."""


class StrangerError(NoServerError):
    """Another program does."""
