"""The one path of every generating route. Start at `generate`.

A dialect supplies a `GenerationRequest` and a `Formatter`. This module prepares the prompts, starts the model, turns
its tokens into text, reasoning and tool calls, and sends what the formatter makes of them.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fitserve.api.errors import ApiError
from fitserve.api.http.events import EventStream, StreamFormat
from fitserve.api.http.request import RequestContext
from fitserve.api.params import (
    GenerationParams,
    configured_max_tokens,
    resolve_logit_bias,
    resolve_reasoning_budget,
    resolve_sampling,
)
from fitserve.api.prompts import check_generates_text
from fitserve.api.tracing.notes import TraceNotes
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
from fitserve.protocol.tokens import Token
from fitserve.supervisor.interface import Answer, Model
from fitserve.worker.intake.calls import PreparedPrompts

# The memory that these take in the front, from the worker's message to the JSON that is sent.
BYTES_PER_TOKEN = 40
BYTES_PER_LOGPROB = 500
BYTES_PER_STOP_CHARACTER = 200
# And these in a worker.
BYTES_PER_GRAMMAR_CHARACTER = 40
BYTES_PER_BIAS = 100

PROGRESS_SECONDS = 0.1


class GenerationRequest(Struct, frozen=True, kw_only=True):
    """What to generate, in the same terms for every dialect."""

    params: GenerationParams  # the model, sampling, stop strings, and whether to stream
    prepare_prompts: Callable[[Model], Awaitable[PreparedPrompts]]  # called once the model is loaded
    max_tokens: int | None
    default_max_tokens: int | None = None  # where neither the request nor the configuration has a limit
    n: int = 1  # choices for each prompt
    logprobs: int | None = None  # how many alternatives to report; None reports no logprobs at all
    logprobs_after_sampling: bool = False
    scores_prompt: bool = False  # report the logprobs of the prompt's own tokens too
    prompt_only: bool = False  # no answer is wanted, so the one token that the model must write is dropped
    reports_progress: bool = False  # of the prefill, in a stream


class Formatter(StreamFormat, ABC):
    """Puts an answer into a dialect's JSON. The events that its methods return are sent if the request streams."""

    keeps_whole_answer = False  # even while streaming it, which then counts as the request's memory

    def on_start(self, generation: "Generation") -> bytes:
        """The model has accepted the prompts. `keep_alive` and `error_event` may come before this."""
        return b""

    def on_progress(self, choice: "Choice", progress: "PromptProgress") -> bytes:
        return b""

    def on_prompt_scores(self, choice: "Choice", tokens: list[Token]) -> bytes:
        """The next tokens of a prompt that is scored. All come before the answer's."""
        return b""

    @abstractmethod
    def on_output(self, choice: "Choice", deltas: list[Delta], tokens: list[Token]) -> bytes:
        """A choice has new tokens. `choice.finish` is set in the last call for it."""

    def on_end(self, generation: "Generation") -> bytes:
        return b""

    @abstractmethod
    def response(self, generation: "Generation") -> object:
        """The JSON of an answer that is not streamed."""


async def generate(ctx: RequestContext, request: GenerationRequest, formatter: Formatter) -> object | None:
    """Answer a request. Returns the JSON to send, or None once the answer has been streamed."""
    if request.params.stream:
        ctx.open_stream_if_kept_waiting(formatter)
    async with ctx.lease(request.params.model) as model:
        check_generates_text(model)
        prepared = await request.prepare_prompts(model)
        sampling = await _build_sampling(ctx, model, request, prepared)
        generation = Generation(ctx, model, request, prepared, sampling, formatter)
        try:
            await generation.start()
            await generation.run()
        finally:
            generation.close()
        return None if request.params.stream else formatter.response(generation)


async def _build_sampling(
    ctx: RequestContext, model: Model, request: GenerationRequest, prepared: PreparedPrompts
) -> Sampling:
    params = request.params
    if params.ignore_eos and prepared.grammar:
        message = "`ignore_eos` cannot go with a schema or a forced tool call, which must end. Leave it out."
        raise ApiError(message, param="ignore_eos")
    sampling = replace(
        resolve_sampling(params, model.info),
        logit_bias=await resolve_logit_bias(params, model),
        grammar=prepared.grammar,
        logprobs=request.logprobs,
        scores_prompt=request.scores_prompt,
        logprobs_after_sampling=request.logprobs_after_sampling,
        cache_scope=ctx.cache_scope(params.cache_salt or ""),
    )
    if prepared.reply and (budget := resolve_reasoning_budget(params, model.info)) is not None:
        message = params.reasoning_budget_message or ""
        sampling = replace(sampling, reasoning_budget=prepared.reply.budget(budget, message))
    if sampling.grammar:
        await model.check_grammar(sampling.grammar)
    return sampling


class Generation:
    """The choices of one request while they run. Choice `i` answers prompt `i // n`."""

    def __init__(
        self,
        ctx: RequestContext,
        model: Model,
        request: GenerationRequest,
        prepared: PreparedPrompts,
        sampling: Sampling,
        formatter: Formatter,
    ) -> None:
        self.request = request
        self.prepared = prepared
        self.sampling = sampling
        self.info = model.info
        self.max_tokens = request.max_tokens or configured_max_tokens(model.info) or request.default_max_tokens
        self.stops = request.params.stop_strings or list(model.preset.stop or ())
        self.choices: list[Choice] = []
        self._ctx = ctx
        self._model = model
        self._formatter = formatter
        self._answers: Sequence[Answer] = ()
        self._stream: EventStream | None = None
        self._metrics = ctx.server.metrics.requests.of(model.id)
        self._token_counters = ctx.server.metrics.requests.tokens_of(model.id, ctx.key_name)

    async def start(self) -> None:
        """Queue every choice in the model, which accepts all or none."""
        prompts = [prompt for prompt in self.prepared.prompts for _ in range(self.request.n)]
        stops = self.stops
        self._ctx.memory.reserve(BYTES_PER_STOP_CHARACTER * sum(map(len, stops)))
        self._ctx.memory.reserve(min(len(prompts), self._model.most_in_worker) * self._bytes_in_worker())
        control_stops = stops_with_control(stops, self.info.control_tokens)

        choices = [(prompt, replace(self.sampling, seed=self.seed_of(index))) for index, prompt in enumerate(prompts)]
        self._answers = await self._model.start(self._ctx.request_id, choices, self.max_tokens, self._ctx.key_digest)

        for index, answer in enumerate(self._answers):
            parser = self.prepared.reply.parser() if self.prepared.reply else None
            text = TextStream(list(stops), keep_control=parser is not None, control_stops=control_stops)
            self.choices.append(Choice(index, answer, len(prompts[index].ids), text, parser))

    async def run(self) -> None:
        """Pass the output of every choice to the formatter, until all have finished."""
        if self.request.params.stream:
            self._stream = await self._ctx.open_stream(self._model, self._formatter)
        await self._send(self._formatter.on_start(self))
        if len(self.choices) == 1:
            await self._run_choice(self.choices[0])
        else:
            try:
                async with asyncio.TaskGroup() as group:
                    for choice in self.choices:
                        group.create_task(self._run_choice(choice))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        await self._send(self._formatter.on_end(self))

    def close(self) -> None:
        """Stop what still runs, and give the log line its counts."""
        for answer in reversed(self._answers):  # from the first, each would free a slot for the next
            answer.close()
        usage = self.usage()
        self._ctx.prompt_tokens += usage.prompt_tokens
        self._ctx.cached_tokens += usage.prompt_tokens_details.cached_tokens
        self._ctx.completion_tokens += usage.completion_tokens
        if self._ctx.trace:
            self._note_for_trace(self._ctx.trace, usage)

    def seed_of(self, choice_index: int) -> int:
        return self.sampling.seed + choice_index % self.request.n

    def prompt_text(self, choice: "Choice") -> str:
        """Only for a dialect that gave `PreparedPrompts.texts`."""
        return self.prepared.texts[choice.index // self.request.n]

    def filled_context(self, choice: "Choice") -> bool:
        """Whether a full context ended the choice, and not its limit on tokens."""
        return choice.finish == "length" and choice.token_count != self.max_tokens

    def usage(self) -> "TokenUsage":
        """The tokens so far. A prompt counts once, however many choices it has."""
        first_choices = self.choices[:: self.request.n]
        prompt = sum(choice.prompt_length for choice in first_choices)
        cached = sum(choice.answer.cached_tokens for choice in first_choices)
        completion = sum(choice.token_count for choice in self.choices)
        reasoning = sum(choice.reasoning_token_count for choice in self.choices)
        return TokenUsage(prompt, completion, prompt + completion, PromptDetails(cached), CompletionDetails(reasoning))

    def _note_for_trace(self, trace: TraceNotes, usage: "TokenUsage") -> None:
        """Stop strings are left out, since they are the request's own text."""
        trace.timelines += [answer.timeline for answer in self._answers]
        trace.finish_reasons += [choice.finish or "error" for choice in self.choices]
        trace.attributes |= {
            "gen_ai.request.max_tokens": self.max_tokens,
            "gen_ai.request.temperature": float(self.sampling.temperature),
            "gen_ai.request.top_k": self.sampling.top_k,
            "gen_ai.request.top_p": float(self.sampling.top_p),
            "gen_ai.request.presence_penalty": float(self.sampling.presence_penalty),
            "gen_ai.request.frequency_penalty": float(self.sampling.frequency_penalty),
            "gen_ai.request.seed": self.request.params.seed,
            "gen_ai.request.stream": self.request.params.stream or None,
            "gen_ai.request.choice.count": self.request.n if self.request.n > 1 else None,
            "gen_ai.usage.reasoning.output_tokens": usage.completion_tokens_details.reasoning_tokens or None,
        }
        first_tokens_at = [choice.first_token_at for choice in self.choices if choice.token_count]
        if self._stream and first_tokens_at:
            trace.attributes.setdefault("gen_ai.response.time_to_first_chunk", min(first_tokens_at) - trace.started)

    async def _run_choice(self, choice: "Choice") -> None:
        hides_reasoning = self.request.params.hides_reasoning
        bytes_per_token = self._bytes_kept_per_token()

        tokens = await self._wait_for_first_tokens(choice)
        while True:
            if bytes_per_token:
                self._ctx.memory.reserve(bytes_per_token * len(tokens))
            deltas = choice.drop_answer(tokens) if self.request.prompt_only else choice.add_tokens(tokens)
            self._token_counters.completion.inc(len(tokens))
            if hides_reasoning:
                deltas = [delta for delta in deltas if not isinstance(delta, Reasoning)]
            await self._send(self._formatter.on_output(choice, deltas, tokens))
            if choice.finish:
                break
            tokens = await choice.answer.read()

        if choice.token_count > 1:
            decode_seconds = time.monotonic() - choice.first_token_at
            self._metrics.time_per_token.observe(decode_seconds / (choice.token_count - 1))

    async def _wait_for_first_tokens(self, choice: "Choice") -> list[Token]:
        if self.request.scores_prompt:
            tokens = await self._report_prompt_scores(choice)
        elif self._stream and self.request.reports_progress:
            tokens = await self._report_prefill_progress(choice)
        else:
            tokens = await choice.answer.read()
        choice.first_token_at = time.monotonic()
        self._metrics.count_first_token(choice.answer, choice.first_token_at - self._ctx.started)
        if choice.index % self.request.n == 0:  # as in `usage`
            self._metrics.count_prompt(choice.answer, choice.prompt_length, self._token_counters)
        return tokens

    async def _report_prompt_scores(self, choice: "Choice") -> list[Token]:
        """Pass the prompt's tokens to the formatter as they come, and return the first that follow them."""
        to_come = choice.prompt_length
        tokens: list[Token] = []
        while to_come and (tokens := await choice.answer.read()):
            scored, tokens = tokens[:to_come], tokens[to_come:]
            to_come -= len(scored)
            self._ctx.memory.reserve(self._bytes_kept_per_token() * len(scored))
            await self._send(self._formatter.on_prompt_scores(choice, scored))
        return tokens or await choice.answer.read()

    async def _report_prefill_progress(self, choice: "Choice") -> list[Token]:
        """Wait for the first tokens, and meanwhile send how much of the prompt has been processed."""
        reported = 0
        tokens = None
        while tokens is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(PROGRESS_SECONDS):
                    tokens = await choice.answer.read()
            progress = choice.progress()
            if progress.processed <= reported:
                continue
            if not reported and progress.cache < progress.processed:
                # Clients take the first report for where the prefill began.
                beginning = replace(progress, processed=progress.cache, time_ms=0)
                await self._send(self._formatter.on_progress(choice, beginning))
            await self._send(self._formatter.on_progress(choice, progress))
            reported = progress.processed
        return tokens

    async def _send(self, events: bytes) -> None:
        if events and self._stream:
            await self._stream.send(events)

    def _bytes_in_worker(self) -> int:
        """What one choice holds in the worker, with its message on the way there. The plan covers its cache cells."""
        media = max(sum(len(item.data) for item in prompt.media) for prompt in self.prepared.prompts)
        grammar = BYTES_PER_GRAMMAR_CHARACTER * len(self.sampling.grammar or "")
        return 2 * media + grammar + BYTES_PER_BIAS * len(self.sampling.logit_bias)

    def _bytes_kept_per_token(self) -> int:
        if self._stream and not self._formatter.keeps_whole_answer:
            return 0
        if self.sampling.logprobs is None:
            return BYTES_PER_TOKEN
        return BYTES_PER_TOKEN + BYTES_PER_LOGPROB * (1 + self.sampling.logprobs)


class Choice:
    """One answer to one prompt. It detokenizes the answer, ends it at a stop string, and parses it into deltas."""

    def __init__(
        self, index: int, answer: Answer, prompt_length: int, text: TextStream, parser: ReplyParser | None
    ) -> None:
        self.index = index
        self.answer = answer
        self.prompt_length = prompt_length
        self.token_count = 0
        self.reasoning_token_count = 0
        self.called_tools = False
        self.finish: Literal["stop", "length"] | None = None
        # Where a formatter can collect an answer that is not streamed:
        self.deltas: list[Delta] = []
        self.tokens: list[Token] = []

        self._text = text
        self._parser = parser
        self._started_at = time.monotonic()
        self.first_token_at = self._started_at
        self._last_token_at = self._started_at

    @property
    def stop_string(self) -> str | None:
        return self._text.stopped

    def add_tokens(self, tokens: list[Token]) -> list[Delta]:
        """Return what these tokens add to the answer. Any that follow a stop string are removed from the list."""
        deltas: list[Delta] = []
        self._last_token_at = time.monotonic()
        for count, token in enumerate(tokens, 1):
            self.token_count += 1
            if token.control and self._parser:
                self._parser.note_control_token(token.piece.decode(errors="replace"))
            self._parse(self._text.push(token), deltas)
            if self._text.stopped:
                del tokens[count:]
                break
        if self._text.stopped or self.answer.finish or not tokens:
            self._finish(deltas)
        return deltas

    def drop_answer(self, tokens: list[Token]) -> list[Delta]:
        """End the choice with no tokens, and remove these from the list."""
        tokens.clear()
        self.finish = "length"
        self.answer.close()
        return []

    def timings(self) -> "Timings":
        cached = self.answer.cached_tokens
        prefilled = self.prompt_length - cached
        prefill_rates = _rates(prefilled, self.first_token_at - self._started_at)
        # The first token comes with the prefill, so the rate of decoding counts the others.
        decode_rates = _rates(self.token_count - 1, self._last_token_at - self.first_token_at)
        return Timings(cached, prefilled, *prefill_rates, self.token_count, *decode_rates)

    def progress(self) -> "PromptProgress":
        milliseconds = round(1000 * (time.monotonic() - self._started_at))
        return PromptProgress(self.prompt_length, self.answer.cached_tokens, self.answer.prompt_read, milliseconds)

    def _finish(self, deltas: list[Delta]) -> None:
        self._parse(self._text.flush(), deltas)
        if self._parser:
            for delta in self._parser.finish():
                self._append(delta, deltas)
        self.finish = "stop" if self._text.stopped else self.answer.finish or "stop"
        self.answer.close()

    def _parse(self, text: str, deltas: list[Delta]) -> None:
        if not text:
            return
        if not self._parser:
            self._append(Content(text), deltas)
            return
        for delta in self._parser.feed(text):
            self._append(delta, deltas)

    def _append(self, delta: Delta, deltas: list[Delta]) -> None:
        """Add a delta, joined to the last one if it continues that, so that a burst of tokens is one event."""
        if isinstance(delta, CallStart):
            self.called_tools = True
            deltas.append(delta)
            return
        if isinstance(delta, Reasoning):
            self.reasoning_token_count = self.token_count
        last = deltas[-1] if deltas else None
        if last and not isinstance(last, CallStart) and _continues(last, delta):
            deltas[-1] = replace(last, text=last.text + delta.text)
        else:
            deltas.append(delta)


def _continues(last: Delta, delta: Delta) -> bool:
    if isinstance(last, CallArguments) and isinstance(delta, CallArguments):
        return last.index == delta.index
    return type(last) is type(delta)


# What an answer says of itself: OpenAI's `usage`, and llama-server's `timings` and `prompt_progress`.


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Timings(Struct):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class PromptProgress(Struct):
    total: int
    cache: int
    processed: int
    time_ms: int


def _rates(tokens: int, seconds: float) -> tuple[float, float, float]:
    """Milliseconds in all, milliseconds a token, and tokens a second."""
    if tokens <= 0 or seconds <= 0:
        return 0.0, 0.0, 0.0
    return round(1000 * seconds, 3), round(1000 * seconds / tokens, 3), round(tokens / seconds, 3)
