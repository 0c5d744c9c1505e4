"""Runs the choices of one request, and turns their tokens into text, reasoning and tool calls."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.api.wire.common import CompletionDetails, PromptDetails, TokenUsage
from fitserve.api.wire.timings import PromptProgress, Timings
from fitserve.chat import (
    CallArguments,
    CallStart,
    Content,
    Delta,
    Reasoning,
    ReplyParser,
    TextStream,
    stops_with_control,
)
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Prompt, Token
from fitserve.supervisor.interface import Answer, Model

# The memory that these take in the front, from the worker's message to the JSON that is sent.
BYTES_PER_TOKEN = 40
BYTES_PER_LOGPROB = 500
BYTES_PER_STOP_CHARACTER = 200
# And these in a worker.
BYTES_PER_GRAMMAR_CHARACTER = 40
BYTES_PER_BIAS = 100

PROGRESS_SECONDS = 0.1


class Order(Struct, frozen=True, kw_only=True):
    prompts: Sequence[Prompt]
    sampling: Sampling
    max_tokens: int | None
    stops: Sequence[str]
    n: int = 1  # choices for each prompt
    new_parser: Callable[[], ReplyParser] | None = None  # without one, everything is content


class Choice:
    def __init__(self, index: int, answer: Answer, order: Order, control_stops: Sequence[str]) -> None:
        self.index = index
        self.answer = answer
        self.token_count = self.reasoning_token_count = 0
        self.finish: Literal["stop", "length"] | None = None
        self.called_tools = False
        self.prompt_length = len(order.prompts[index // order.n].ids)
        self.first_token_at: float | None = None
        self._started = self._last_token_at = time.monotonic()
        self._parser = order.new_parser() if order.new_parser else None
        self._text = TextStream(list(order.stops), keep_control=self._parser is not None, control_stops=control_stops)

    @property
    def stop_string(self) -> str | None:
        return self._text.stopped

    def timings(self) -> Timings:
        cached, first = self.answer.cached_tokens, self.first_token_at or self._started
        reading = first - self._started
        return Timings.of(cached, self.prompt_length - cached, reading, self.token_count, self._last_token_at - first)

    def progress(self) -> PromptProgress:
        milliseconds = round(1000 * (time.monotonic() - self._started))
        return PromptProgress(self.prompt_length, self.answer.cached_tokens, self.answer.prompt_read, milliseconds)

    def take(self, tokens: list[Token]) -> list[Delta]:
        """What these tokens add to the answer. Any that follow a stop string are dropped from the list."""
        deltas: list[Delta] = []
        self._last_token_at = time.monotonic()
        for taken, token in enumerate(tokens, 1):
            self.token_count += 1
            if token.control and self._parser:
                self._parser.note_control_token(token.piece.decode(errors="replace"))
            self._parse(self._text.push(token), deltas)
            if self._text.stopped:
                del tokens[taken:]
                break
        if self._text.stopped or self.answer.finish or not tokens:
            self._end(deltas)
        return deltas

    def _end(self, deltas: list[Delta]) -> None:
        self._parse(self._text.flush(), deltas)
        for delta in self._parser.finish() if self._parser else ():
            self._add(delta, deltas)
        self.finish = "stop" if self._text.stopped else self.answer.finish or "stop"
        self.answer.close()

    def _parse(self, text: str, deltas: list[Delta]) -> None:
        if text:
            for delta in self._parser.feed(text) if self._parser else (Content(text),):
                self._add(delta, deltas)

    def _add(self, delta: Delta, deltas: list[Delta]) -> None:
        """Neighbours of one kind are joined, so that a burst of tokens is one event."""
        last = deltas[-1] if deltas else None
        if isinstance(delta, Reasoning):
            self.reasoning_token_count = self.token_count
        if isinstance(delta, CallStart):
            self.called_tools = True
        elif last and type(last) is type(delta) and not isinstance(last, CallStart) and _same_call(last, delta):
            delta = replace(delta, text=last.text + delta.text)
            deltas.pop()
        deltas.append(delta)


def _same_call(one: Delta, other: Delta) -> bool:
    return not isinstance(one, CallArguments) or not isinstance(other, CallArguments) or one.index == other.index


# Gets what one read added to a choice. `Choice.finish` is set for the last call.
Listener = Callable[[Choice, list[Delta], list[Token]], Awaitable[None]]
ProgressListener = Callable[[Choice, PromptProgress], Awaitable[None]]


class Transcript(Struct):
    deltas: list[Delta] = []
    tokens: list[Token] = []  # kept only for their logprobs or ids


class Generation:
    def __init__(self, exchange: Exchange, model_id: str, order: Order) -> None:
        self.choices: list[Choice] = []
        self.order = order
        self._exchange = exchange
        self._traffic = exchange.service.metrics.traffic.of(model_id)

    async def run(
        self, listener: Listener, *, keeps_all: bool = False, on_progress: ProgressListener | None = None
    ) -> None:
        """`keeps_all` says that the listener holds the whole answer, which then counts as the request's memory."""
        logprobs = self.order.sampling.logprobs
        kept_bytes = keeps_all * (BYTES_PER_TOKEN + (0 if logprobs is None else BYTES_PER_LOGPROB * (1 + logprobs)))
        if len(self.choices) == 1:
            await self._follow(self.choices[0], listener, kept_bytes, on_progress)
            return
        try:
            async with asyncio.TaskGroup() as group:
                for choice in self.choices:
                    group.create_task(self._follow(choice, listener, kept_bytes, on_progress))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def transcripts(self, *, with_tokens: bool = False) -> list[Transcript]:
        transcripts = [Transcript() for _ in self.choices]

        async def keep(choice: Choice, deltas: list[Delta], tokens: list[Token]) -> None:
            transcripts[choice.index].deltas += deltas
            if with_tokens or self.order.sampling.logprobs is not None:
                transcripts[choice.index].tokens += tokens

        await self.run(keep, keeps_all=True)
        return transcripts

    def usage(self) -> TokenUsage:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self.order.n]
        prompt = sum(len(prompt.ids) for prompt in self.order.prompts[: len(firsts)])
        cached = sum(choice.answer.cached_tokens for choice in firsts)
        completion = sum(choice.token_count for choice in self.choices)
        reasoning = sum(choice.reasoning_token_count for choice in self.choices)
        return TokenUsage(prompt, completion, prompt + completion, PromptDetails(cached), CompletionDetails(reasoning))

    def record_usage(self) -> None:
        usage = self.usage()
        self._exchange.prompt_tokens = usage.prompt_tokens
        self._exchange.cached_tokens = usage.prompt_tokens_details.cached_tokens
        self._exchange.completion_tokens = usage.completion_tokens

    async def _follow(
        self, choice: Choice, listener: Listener, kept_bytes: int, on_progress: ProgressListener | None
    ) -> None:
        while choice.finish is None:
            is_first = choice.first_token_at is None
            tokens = await (_read_telling(choice, on_progress) if is_first and on_progress else choice.answer.read())
            if is_first:
                now = choice.first_token_at = time.monotonic()
                self._traffic.began(choice.answer, now - self._exchange.started)
                if choice.index % self.order.n == 0:  # as in `usage`
                    self._traffic.count_prompt(choice.answer, choice.prompt_length)
            self._exchange.allowance.take(kept_bytes * len(tokens))
            deltas = choice.take(tokens)
            self._traffic.completion_tokens.inc(len(tokens))
            await listener(choice, deltas, tokens)
        if choice.first_token_at is not None and choice.token_count > 1:
            self._traffic.time_per_token.observe((time.monotonic() - choice.first_token_at) / (choice.token_count - 1))


async def _read_telling(choice: Choice, on_progress: ProgressListener) -> list[Token]:
    """The first tokens, and meanwhile how far the prompt has been read."""
    told, tokens = -1, None
    while tokens is None:
        with suppress(TimeoutError):
            async with asyncio.timeout(PROGRESS_SECONDS):
                tokens = await choice.answer.read()
        if (reached := choice.progress()).processed > max(told, 0):
            if told < 0 and reached.cache < reached.processed:  # clients take the first for where reading began
                await on_progress(choice, replace(reached, processed=reached.cache, time_ms=0))
            await on_progress(choice, reached)
            told = reached.processed
    return tokens


def _bytes_in_worker(order: Order) -> int:
    """What one choice holds there, with its message on the way. The plan has its cache cells."""
    pictures = max(sum(map(len, prompt.pictures)) for prompt in order.prompts)
    grammar = BYTES_PER_GRAMMAR_CHARACTER * len(order.sampling.grammar or "")
    return 2 * pictures + grammar + BYTES_PER_BIAS * len(order.sampling.logit_bias)


def check_generates(model: Model) -> None:
    if model.info.shape.embedding:
        kind, route = ("a reranking", "/v1/rerank") if model.info.reranks else ("an embedding", "/v1/embeddings")
        raise ApiError(f"{model.id} is {kind} model and writes no text. Use {route}.", param="model")


@asynccontextmanager
async def generate(exchange: Exchange, model: Model, order: Order) -> AsyncIterator[Generation]:
    """Every choice is accepted by the model before the block begins, and stopped when it ends."""
    if order.sampling.grammar:
        await model.check_grammar(order.sampling.grammar)
    exchange.allowance.take(BYTES_PER_STOP_CHARACTER * sum(map(len, order.stops)))
    generation, count = Generation(exchange, model.id, order), len(order.prompts) * order.n
    exchange.allowance.take(min(count, model.most_in_worker) * _bytes_in_worker(order))
    sampling = replace(order.sampling, cache_scope=exchange.cache_scope(order.sampling.cache_scope))
    choices = [
        (order.prompts[index // order.n], replace(sampling, seed=sampling.seed + index % order.n))
        for index in range(count)
    ]
    control_stops = stops_with_control(order.stops, model.info.control_tokens)
    answers = await model.start(exchange.id, choices, order.max_tokens, exchange.key_digest)
    try:
        generation.choices = [Choice(index, answer, order, control_stops) for index, answer in enumerate(answers)]
        yield generation
    finally:
        for answer in reversed(answers):  # or each would make way for the next
            answer.close()
        generation.record_usage()
