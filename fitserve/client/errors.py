"""Why a call to a server, or the start of an agent, failed."""


class ClientError(Exception):
    """The message names the cause and the fix."""


class PromptTooLongError(ClientError):
    """The prompt does not fit the context."""


class NoSuchModelError(ClientError):
    """The server has no model of that name."""


class KeyRefusedError(ClientError):
    """A key is missing or wrong."""


class UntrustedError(ClientError):
    """The server's certificate could not be verified."""


class NoServerError(ClientError):
    """Nothing answers at the address. The fix depends on where the address came from, so the caller adds it."""


class StrangerError(NoServerError):
    """Another program answers at the address."""
