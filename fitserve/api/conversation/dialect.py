"""What a dialect gives the core: a request in neutral terms, and a writer for its answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from msgspec import Struct

from fitserve.api.events import Framing
from fitserve.api.generation import Choice, Generation
from fitserve.api.wire.common import GenerationRequest
from fitserve.api.wire.timings import PromptProgress
from fitserve.chat import Conversation, Delta
from fitserve.protocol.tokens import Token


class Inquiry(Struct, frozen=True, kw_only=True):
    fields: GenerationRequest  # the model, sampling, stop strings, and whether to stream
    conversation: Callable[[], Conversation]  # deferred, so that a large one is read off the event loop
    max_tokens: int | None
    n: int = 1
    logprobs: int | None = None
    left_out: Collection[str] = ()  # types of tools that only their provider can run
    wants_progress: bool = False


class Writer(Framing, ABC):
    """Turns deltas into a dialect's events, or into its whole answer. What a method returns is sent, if streaming."""

    keeps_streams = False  # whether it holds the whole answer even while streaming it

    @abstractmethod
    def begin(self, generation: Generation) -> bytes:
        """The model has accepted the prompt. `keep_alive` and `failure` may come before this."""

    @abstractmethod
    def add(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        """`choice.finish` is set in the last call for each choice."""

    def progress(self, choice: Choice, reached: PromptProgress) -> bytes:
        return b""

    @abstractmethod
    def end(self, generation: Generation) -> bytes: ...

    @abstractmethod
    def whole(self, generation: Generation) -> object:
        """The JSON of an answer that is not streamed."""
