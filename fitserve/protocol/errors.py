"""Why a request cannot be served. Each message is written for the client."""

from collections.abc import Sequence


class ServeError(Exception):
    pass


class UnknownModelError(ServeError):
    def __init__(self, name: str, known: Sequence[str] = (), called: str = "model", why: str = "") -> None:
        has = ", ".join(known) or "none. With --library, `fitserve pull` adds one"
        super().__init__(f"The {called} {name[:200]!r} {why or f'does not exist. This server has: {has}.'}")


class BadInputError(ServeError):
    """The request is at fault: a grammar, picture or token id that the engine cannot use."""


class UndecodableError(BadInputError):
    """A picture or a clip is damaged, or its decoder ran out of memory: some report both alike."""


class ContextExceededError(ServeError):
    """Clients tell it from other errors by its first words, and then shorten their conversation."""

    def __init__(self, context: int, tokens: int, why_short: str = "", *, reached: str = "the prompt has") -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens, but {reached} {tokens} tokens."
            f"{why_short} Shorten the prompt."
        )
        self.context, self.tokens, self.why_short = context, tokens, why_short


class QueueFullError(ServeError):
    pass


class UnavailableError(ServeError):
    """The model cannot be loaded, or the server is stopping."""


class ModelChangedError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("The model's file was changed while this request was being answered. Send it again.")


class PoisonousRequestError(ServeError):
    """The worker died twice with this request alone in it."""


class CannotServeError(UnavailableError):
    """No retry can help: a bad file, or nothing fits."""
