"""Puts an answer into Ollama's JSON: one object, or a stream with an object on each line."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from fitserve.api.dialects.common import content_of, parse_arguments, token_logprob, whole_calls
from fitserve.api.dialects.ollama.wire import (
    OllamaError,
    OllamaFunctionCall,
    OllamaMessage,
    OllamaParams,
    OllamaResponse,
    OllamaToolCall,
    nanoseconds,
)
from fitserve.api.errors import ApiError
from fitserve.api.generation import BYTES_PER_TOKEN, Choice, Formatter, Generation
from fitserve.api.http.events import JSON_LINES
from fitserve.api.http.request import RequestContext
from fitserve.chat import Content, Delta, Reasoning
from fitserve.protocol.tokens import Token


class OllamaFormatter(Formatter):
    content_type = JSON_LINES

    def __init__(self, ctx: RequestContext, body: OllamaParams) -> None:
        self.loaded_at = ctx.started
        self._ctx = ctx
        self._body = body

    @abstractmethod
    def chunk(self, content: str = "", thinking: str = "", calls: Sequence[OllamaToolCall] = ()) -> OllamaResponse:
        """A part of the answer, in the route's own fields."""

    def keep_alive(self) -> bytes:
        """Clients parse every line, so this cannot be a blank one."""
        return _line(self.chunk())

    def error_event(self, error: ApiError) -> bytes:
        return _line(OllamaError.of(error))

    def on_output(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        if not self._body.stream:
            choice.deltas += deltas
            if self._body.logprobs:
                choice.tokens += tokens
            return b""

        chunks = []
        for delta in deltas:  # each gets a line, since clients take a line for either thinking or content
            match delta:
                case Content():
                    chunks.append(self.chunk(content=delta.text))
                case Reasoning():
                    chunks.append(self.chunk(thinking=delta.text))
                case _:
                    choice.deltas.append(delta)  # a call is sent whole, at the end
        if self._body.logprobs and tokens:
            chunks = chunks or [self.chunk()]
            chunks[0].logprobs = [token_logprob(token) for token in tokens]
        if choice.finish and (calls := _tool_calls(choice)):
            chunks.append(self.chunk(calls=calls))
        return b"".join(map(_line, chunks))

    def on_end(self, generation: Generation) -> bytes:
        return _line(self._as_last(self.chunk(), generation)) if self._body.stream else b""

    def response(self, generation: Generation) -> OllamaResponse:
        (choice,) = generation.choices
        thinking = "".join(delta.text for delta in choice.deltas if isinstance(delta, Reasoning))
        whole = self.chunk(content_of(choice.deltas), thinking, _tool_calls(choice))
        if self._body.logprobs:
            whole.logprobs = [token_logprob(token) for token in choice.tokens]
        return self._as_last(whole, generation)

    def _empty_chunk(self) -> OllamaResponse:
        return OllamaResponse(model=self._body.model or self._ctx.model_id, created_at=datetime.now(UTC), done=False)

    def _as_last(self, chunk: OllamaResponse, generation: Generation) -> OllamaResponse:
        (choice,) = generation.choices
        timings = choice.timings()
        chunk.done = True
        chunk.done_reason = choice.finish
        chunk.total_duration = nanoseconds(time.monotonic() - self._ctx.started)
        chunk.load_duration = nanoseconds(self.loaded_at - self._ctx.started)
        chunk.prompt_eval_count = choice.prompt_length
        chunk.prompt_eval_cached_count = timings.cache_n
        chunk.prompt_eval_duration = nanoseconds(timings.prompt_ms / 1000)
        chunk.eval_count = choice.token_count
        # Clients divide the count by this, and the time of the first token is hidden in the prefill.
        seconds_per_token = (timings.predicted_per_token_ms or timings.prompt_ms) / 1000
        chunk.eval_duration = nanoseconds(choice.token_count * seconds_per_token)
        return chunk


class ChatFormatter(OllamaFormatter):
    def chunk(self, content: str = "", thinking: str = "", calls: Sequence[OllamaToolCall] = ()) -> OllamaResponse:
        chunk = self._empty_chunk()
        chunk.message = OllamaMessage("assistant", content, thinking or None, tool_calls=list(calls) or None)
        return chunk


class GenerateFormatter(OllamaFormatter):
    keeps_whole_answer = True  # for `context`

    def __init__(self, ctx: RequestContext, body: OllamaParams) -> None:
        super().__init__(ctx, body)
        self._answer_ids: list[int] = []

    def chunk(self, content: str = "", thinking: str = "", calls: Sequence[OllamaToolCall] = ()) -> OllamaResponse:
        chunk = self._empty_chunk()
        chunk.response = content
        chunk.thinking = thinking or None
        return chunk

    def on_output(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        self._answer_ids += [token.id for token in tokens]
        return super().on_output(choice, deltas, tokens)

    def _as_last(self, chunk: OllamaResponse, generation: Generation) -> OllamaResponse:
        if generation.prepared.reply:  # a raw prompt has no turn to follow
            (prompt,) = generation.prepared.prompts
            self._ctx.memory.reserve(BYTES_PER_TOKEN * len(prompt.ids))
            text_ids = [token_id for token_id in prompt.ids if token_id >= 0]  # the others stand for pictures
            chunk.context = text_ids + self._answer_ids
        return super()._as_last(chunk, generation)


def _tool_calls(choice: Choice) -> list[OllamaToolCall]:
    calls = whole_calls(choice.deltas)
    if choice.finish == "length":  # the last may be cut off, and clients run whatever call they get
        calls = calls[:-1]
    return [
        OllamaToolCall(OllamaFunctionCall(call.name, parse_arguments(call.arguments), index), call.id)
        for index, call in enumerate(calls)
    ]


def _line(data: object) -> bytes:
    return msgspec.json.encode(data) + b"\n"
