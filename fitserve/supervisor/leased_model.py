"""A loaded model, as one request uses it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from msgspec.structs import replace

from fitserve.chat import Conversation
from fitserve.fit.budget import TrafficBounds
from fitserve.fit.causes import Cause, Failure
from fitserve.planning.spec import Policy
from fitserve.planning.stages import longest_to_grow_to
from fitserve.protocol import messages as m
from fitserve.protocol.errors import (
    BadInputError,
    ContextExceededError,
    ModelChangedError,
    PoisonousRequestError,
    QueueFullError,
    UnavailableError,
)
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Clip, Part, Prompt, TokenIds
from fitserve.supervisor.model.lifecycle import Lifecycle
from fitserve.supervisor.model.moves import Grow
from fitserve.supervisor.model.worker import Connection
from fitserve.supervisor.requests.answer import Answer, Contexts, Request
from fitserve.supervisor.routing import Route
from fitserve.worker.intake import calls
from fitserve.worker.intake.pool import IntakeGoneError
from fitserve.worker.process import RefusedError, WorkerFailedError

R = TypeVar("R", bound=m.Reply)
T = TypeVar("T")

TRIES = 3
MOST_RESTARTS_MET = 16
EMBEDDED_AT_ONCE = 4096  # tokens; other requests get their turn in between
INTAKE_IS_GONE = Failure(Cause.UNKNOWN, words="the worker can start no more intake processes")


class LeasedModel:
    """`interface.Model` says what its methods promise."""

    def __init__(self, route: Route, policy: Policy, bounds: TrafficBounds, release: Callable[[], None]) -> None:
        model, info = route.model, route.model.snapshot.worker.info
        assert info, "a lease is granted on a loaded model"
        self.id = route.model_id
        self.name = route.entry.id
        self.preset = route.entry.preset
        self.info = replace(info, sampling=info.sampling | self.preset.sampling)
        self._model = model
        self._policy = policy
        self._bounds = bounds
        self._release = release
        self._stamps = model.snapshot.worker.stamps

    @property
    def context(self) -> int:
        return self._contexts.promised

    @property
    def most_in_worker(self) -> int:
        return self._model.snapshot.slots

    @property
    def degraded(self) -> bool:
        return self._model.snapshot.degraded

    async def tokenize(self, parts: Sequence[Part], *, add_special: bool, most_tokens: int | None = None) -> Prompt:
        call = calls.Tokenize(parts, add_special, most_tokens or self._longest_prompt, self._bounds)
        with self._within(most_tokens):
            return await self._with_media(await self._intake(call), call.most_tokens)

    async def render(self, conversation: Conversation, *, most_tokens: int | None = None) -> calls.PreparedPrompts:
        call = calls.Render(conversation, most_tokens or self._longest_prompt, self._bounds)
        with self._within(most_tokens):
            rendered = await self._intake(call)
            prompt = await self._with_media(rendered.prompts[0], call.most_tokens)
            return rendered._replace(prompts=[replace(prompt, is_chat=True)])

    async def apply_template(self, conversation: Conversation) -> str:
        return await self._intake(calls.ApplyTemplate(conversation))

    async def cut_recording(self, recording: Clip) -> list[Clip]:
        return await self._intake(calls.CutRecording(recording, self._bounds))

    async def write_grammar(self, source: dict[str, Any] | str, *, strict: bool) -> tuple[str, set[str]]:
        return await self._intake(calls.WriteGrammar(source, strict))

    async def template_facts(self) -> m.TemplateFacts | None:
        return await self._model.template.result() or await self._intake(calls.ProbeTemplate())

    async def detokenize(self, ids: Sequence[int]) -> list[bytes]:
        return await self._intake(calls.Detokenize(ids))

    async def check_grammar(self, grammar: str) -> None:
        await self._intake(calls.CheckGrammar(grammar))

    async def start(
        self, request_id: str, choices: Sequence[tuple[Prompt, Sampling]], max_tokens: int | None, key: str = ""
    ) -> list[Answer]:
        await self._require_context([prompt for prompt, _ in choices], answer_tokens=1)
        make_room_in_queue(self._model, self._policy, newcomers=len(choices))
        request = Request(key=key, max_tokens=max_tokens, stamps=self._stamps, most_unread=self._bounds.unread_tokens)
        in_flight, answers = self._model.answers, []
        for index, (prompt, sampling) in enumerate(choices):
            answer_id = request_id if len(choices) == 1 else f"{request_id}-{index}"
            answers.append(Answer(answer_id, request, prompt, sampling, self._contexts, in_flight.changed))
        in_flight.add(answers)
        self._release()  # from here on the answers hold the model, and only while their readers keep up
        return answers

    async def embed(self, inputs: Sequence[Prompt]) -> list[bytes]:
        await self._require_context(inputs, answer_tokens=0)
        vectors = []
        for chunk in _chunks(inputs):
            vectors += (await self._call_worker(m.Embed(chunk), m.Embedded)).vectors
        return vectors

    @property
    def _contexts(self) -> Contexts:
        snapshot, requested = self._model.snapshot, self._model.spec.requested
        if coming := self._model.answers.coming_context:
            context = min(snapshot.context, coming)
            return Contexts(context, context, context)
        longest = longest_to_grow_to(requested, self.info.shape) if self._policy.grow_context else 0
        return Contexts(snapshot.context, snapshot.promised_context, max(longest, snapshot.promised_context))

    @property
    def _longest_prompt(self) -> int:
        return self._contexts.longest

    async def _require_context(self, prompts: Sequence[Prompt], answer_tokens: int) -> None:
        """Have the model refit if a prompt is too long for it, and refuse the prompt if that does not help."""
        if not all(prompt.ids for prompt in prompts):
            raise BadInputError("The prompt is empty. Send at least one token.")
        longest = max(len(prompt.ids) for prompt in prompts)
        needed = longest + answer_tokens
        await self._connection()
        for _ in range(TRIES):  # the worker can die while it plans for this
            if self._contexts.allocated < needed <= self._longest_prompt:
                await self._model.ask(Grow(needed))
                await self._connection()
        if needed > self._contexts.allocated:
            raise self._too_long(longest)
        self._model.answers.lengths.note(needed)

    def _too_long(self, tokens: int, is_exact: bool = True) -> ContextExceededError:
        reached = "the prompt has" if is_exact else "the prompt has more than"
        context, why = self._model.snapshot.context_against(tokens)
        if coming := self._model.answers.coming_context:
            context, why = min(context, coming), " New limits on memory are about to take effect."
        return ContextExceededError(context, tokens, why, reached=reached)

    @contextmanager
    def _within(self, most_tokens: int | None) -> Iterator[None]:
        try:
            yield
        except calls.TooManyTokensError as error:
            if most_tokens:
                raise BadInputError(
                    f"The text is over the limit of {most_tokens:,} tokens. Send it in parts."
                ) from None
            raise self._too_long(error.count, error.is_exact) from None

    async def _with_media(self, prompt: Prompt, most_tokens: int) -> Prompt:
        """Give each picture and clip as many ids as it takes cells, which only the worker's projector knows."""
        ids, marks, end = prompt.ids, prompt.marks, 0
        for item in prompt.media:
            start = ids.index(calls.MEDIA_ID, end)
            if start > most_tokens:
                raise calls.TooManyTokensError(most_tokens)
            cells = (await self._call_worker(m.SplitMedia(item), m.Split)).ids
            marks = [replace(mark, length=mark.length + len(cells)) if mark.length > start else mark for mark in marks]
            end = start + len(cells)
            ids[start : start + 1] = cells
        if len(ids) > most_tokens:
            raise calls.TooManyTokensError(len(ids), is_exact=True)
        return Prompt(ids, prompt.media, marks)

    async def _connection(self) -> Connection:
        connection = await self._model.connection()
        if self._model.snapshot.worker.stamps != self._stamps:
            raise ModelChangedError
        return connection

    async def _intake(self, call: calls.Call[T]) -> T:
        for _ in range(MOST_RESTARTS_MET):
            worker, intake = await self._connection()
            try:
                return await intake.run(call)
            except IntakeGoneError:
                await worker.fail_unless_dying(INTAKE_IS_GONE)
        raise UnavailableError(f"The worker of {self.id} keeps restarting. Try again shortly.")

    async def _call_worker(self, call: m.Call, expected: type[R]) -> R:
        answers, crashes = self._model.answers, 0
        async with answers.engine_call:
            while crashes < TRIES:
                worker, _ = await self._connection()
                try:
                    reply = await worker.call(call, expected)
                except RefusedError as error:
                    raise BadInputError(str(error)) from error
                except WorkerFailedError as error:
                    is_blameless = error.outside or error.failure.out_of_memory or error.failure.cause is Cause.NONE
                    if not is_blameless:
                        crashes += 1
                else:
                    answers.progressed = True
                    return reply
        raise PoisonousRequestError("The engine failed each time it was given this request, so it is refused.")


def make_room_in_queue(model: Lifecycle, policy: Policy, *, newcomers: int) -> None:
    """Raises `QueueFullError` unless that many more fit, if need be without the answers that nobody is reading."""
    while model.answers.queued + newcomers > policy.max_queue + model.snapshot.slots:
        if not model.answers.drop_stalled_reader():
            waiting = f"{policy.max_queue} requests are already waiting for {model.spec.id}"
            raise QueueFullError(f"{waiting}. Try again shortly.")


def _chunks(inputs: Sequence[Prompt]) -> Iterator[list[TokenIds]]:
    chunk: list[TokenIds] = []
    size = 0
    for prompt in inputs:
        chunk.append(prompt.ids)
        size += len(prompt.ids)
        if size >= EMBEDDED_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
