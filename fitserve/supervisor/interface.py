"""What the API needs of the supervisor."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, NamedTuple, Protocol

from fitserve.chat import Conversation
from fitserve.fit.attempt import Attempt
from fitserve.fit.budget import Limits, TrafficBounds
from fitserve.fit.device_amounts import DeviceAmounts
from fitserve.planning.spec import Located, ModelSpec
from fitserve.protocol.messages import ModelInfo, TemplateFacts
from fitserve.protocol.preset import Preset
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.status import ModelStatus, Phase, PodLoad, StageStart
from fitserve.protocol.tokens import Clip, Part, Prompt, Task, Token
from fitserve.worker.intake.calls import PreparedPrompts


class Answer(Protocol):
    """One answer on its way. It outlives workers: after a crash it carries on from the tokens it has."""

    @property
    def finish(self) -> Literal["stop", "length"] | None:
        """Set once `read` has returned the last tokens."""

    @property
    def cached_tokens(self) -> int:
        """How much of the prompt was reused rather than computed."""

    @property
    def prompt_read(self) -> int: ...

    @property
    def queue_seconds(self) -> float | None:
        """How long it waited for a slot; None until it has one."""

    @property
    def timeline(self) -> Sequence[StageStart]: ...

    async def read(self) -> list[Token]:
        """Wait for tokens and return all that have come; [] at the end. Raises `ServeError`. Safe to cancel."""

    def close(self) -> None:
        """Stop generating and free the slot. Closing twice is harmless."""


class Model(Protocol):
    """Valid inside `Models.lease`. Each coroutine waits out a refit, and raises only `ServeError`.

    The caller checks that token ids are in the vocabulary, and that the model is of the right kind.
    """

    @property
    def id(self) -> str:
        """Of the loaded model, as /status and the metrics show it."""

    @property
    def name(self) -> str:
        """The id of the entry that the request named. Entries that differ only in their presets share a model."""

    @property
    def preset(self) -> Preset: ...

    @property
    def info(self) -> ModelInfo:
        """With the configured chat template and the preset's sampling defaults laid over the file's."""

    @property
    def context(self) -> int: ...

    @property
    def most_in_worker(self) -> int:
        """How many of one request's answers the worker holds at once, each with its own copy of the request."""

    @property
    def degraded(self) -> bool: ...

    async def tokenize(self, parts: Sequence[Part], *, add_special: bool, most_tokens: int | None = None) -> Prompt:
        """`add_special` adds the BOS (and EOS or SEP) that the model wants, unless the text already has it.

        A huge text is refused as soon as it is past `most_tokens`, which by default is the most that could be served.
        """

    async def render(self, conversation: Conversation, *, most_tokens: int | None = None) -> PreparedPrompts:
        """Through the chat template, and tokenized. Also raises `ChatError`."""

    async def apply_template(self, conversation: Conversation) -> str: ...

    async def cut_recording(self, recording: Clip) -> list[Clip]:
        """Decode an audio file, and cut it at its pauses into windows. Only for a model that hears."""

    async def write_grammar(self, source: dict[str, Any] | str, *, strict: bool) -> tuple[str, set[str]]:
        """From a schema or from GBNF, with the keywords that it does not enforce. Also raises `ChatError`."""

    async def template_facts(self) -> TemplateFacts | None:
        """None if it cannot chat."""

    async def detokenize(self, ids: Sequence[int]) -> list[bytes]:
        """The piece of each token, control tokens as their text."""

    async def check_grammar(self, grammar: str) -> None: ...

    async def start(
        self, request_id: str, choices: Sequence[tuple[Prompt, Sampling]], max_tokens: int | None, key: str = ""
    ) -> Sequence[Answer]:
        """Check the prompts (empty, too long), refit for them if that helps, and queue an answer for each or for none.

        Requests take turns for the slots, and so do the API keys, which `key` tells apart.
        This must be the last call, since a model may be unloaded under a reader that stalls.
        """

    async def embed(self, inputs: Sequence[Prompt]) -> list[bytes]:
        """Little-endian float32 vectors of unit length, or a reranker's scores. Only for an `embedding` shape."""


class Description(NamedTuple):
    """What is known of a model without loading it."""

    spec: ModelSpec  # of the entry that was named
    model_id: str
    located: Located | None  # None if its files are broken, not downloaded yet, or were not to be read
    idle_seconds_left: float  # until it unloads if no request comes; infinite if it stays


class Models(Protocol):
    @property
    def ready(self) -> bool:
        """Whether requests will be served. It holds through a refit, and turns false when the server drains."""

    def unserved(self) -> list[str]:
        """The ids of the models that have failed, or are not downloaded."""

    def lease(self, name: str | None, request_id: str = "", task: Task = "text") -> AbstractAsyncContextManager[Model]:
        """Route by id or alias, wait until the model is loaded, and keep it from eviction while it is needed.

        `any`, or no name, leads to the default model, or else to the first that can do the task.
        Raises `UnknownModelError`, `QueueFullError` or `UnavailableError`. Leaving never awaits, so it is safe
        in a cancelled task. Close every `Answer` before leaving.
        """

    async def id_for(self, name: str | None) -> str:
        """Of the model that would write text for that name. Raises `UnknownModelError`."""

    async def listed_name(self, name: str) -> str:
        """The id for which a name is another spelling, or a short form. Raises `UnknownModelError`."""

    async def files_ids(self) -> Mapping[str, str]:
        """By id, for the models whose files are known."""

    async def describe(self, name: str | None, *, read_files: bool = True) -> Description:
        """Of the entry that would write text for that name. Raises `UnknownModelError`.

        Without `read_files`, those of a model in the library are not read.
        """

    def keep_loaded(self, model_id: str, seconds: float, *, by_operator: bool) -> bool:
        """Have a model unload after so long without a request, this once. Returns whether it will."""

    def aliases(self) -> Mapping[str, str]:
        """Each further listed name, an alias or a preset, with the id of its model."""

    def status(self) -> list[ModelStatus]: ...

    async def refresh_status(self, *, idle_cards: bool) -> None:
        """Have the list of models read again, and perhaps the idle cards, unless that was done lately.

        It does not wait for a slow reading, which a later `status` shows.
        """

    def pod_load(self) -> PodLoad: ...

    def attempts_of(self, model_id: str) -> Sequence[Attempt]:
        """As in its status, but cheap enough for every request."""

    @property
    def ids(self) -> Sequence[str]: ...

    @property
    def phase(self) -> Phase: ...

    async def look_for_models(self) -> None:
        """Read the folder of models and the library again."""

    async def load(self, name: str) -> str:
        """Returns its id once it serves. Raises `UnknownModelError` or `UnavailableError`."""

    async def unload(self, name: str) -> str:
        """Returns its id once its answers have ended and its memory is free. Raises `UnknownModelError`."""

    async def forget(self, name: str | None) -> list[str]:
        """Drop what failures taught that model, or every one. Returns their ids. Raises `UnknownModelError`."""

    @property
    def limits(self) -> Limits: ...

    @property
    def traffic_bounds(self) -> TrafficBounds:
        """Under the limits that are in force."""

    async def change_limits(self, changes: Mapping[str, DeviceAmounts | None]) -> None:
        """Returns once the models have refitted. Raises `BadInputError`, and changes nothing, if one could not."""
