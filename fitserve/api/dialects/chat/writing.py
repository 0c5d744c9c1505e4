"""Writes a chat completion, whole or in chunks."""

from collections import defaultdict

from fitserve.api.conversation.dialect import Writer
from fitserve.api.dialects.chat import wire
from fitserve.api.dialects.chat.wire import ChunkChoice, MessageDelta
from fitserve.api.events import DONE, event
from fitserve.api.exchange import Exchange
from fitserve.api.generation import Choice, Generation, Transcript
from fitserve.api.wire.common import TokenUsage, token_logprob
from fitserve.api.wire.timings import PromptProgress, Timings
from fitserve.chat import CallArguments, CallStart, Content, Delta, Reasoning
from fitserve.protocol.tokens import Token


class ChatWriter(Writer):
    def __init__(self, request: wire.ChatRequest, exchange: Exchange) -> None:
        self._request = request
        self._exchange = exchange
        self._said: defaultdict[int, Transcript] = defaultdict(Transcript)

    @property
    def _heading(self) -> tuple[str, int, str]:
        return f"chatcmpl-{self._exchange.id}", self._exchange.created, self._exchange.model_id

    def begin(self, generation: Generation) -> bytes:
        opening = MessageDelta(role="assistant", content="")
        return b"".join(self._chunk([ChunkChoice(choice.index, opening)]) for choice in generation.choices)

    def add(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        if not self._request.stream:
            self._said[choice.index].deltas += deltas
            self._said[choice.index].tokens += tokens if self._request.logprobs else ()
            return b""
        pieces = [ChunkChoice(choice.index, _message_delta(delta)) for delta in deltas]
        if self._request.logprobs and tokens:
            pieces = pieces or [ChunkChoice(choice.index, MessageDelta())]
            pieces[0].logprobs = _logprobs(tokens)
        if choice.finish:
            pieces.append(ChunkChoice(choice.index, MessageDelta(), finish_reason=_finish_reason(choice)))
        timings = choice.timings() if choice.finish or self._request.timings_per_token else None
        return b"".join([self._chunk([piece], timings=timings if piece is pieces[-1] else None) for piece in pieces])

    def progress(self, choice: Choice, reached: PromptProgress) -> bytes:
        nothing = ChunkChoice(choice.index, MessageDelta())
        return event(wire.ChatCompletionChunk(*self._heading, [nothing], prompt_progress=reached))

    def end(self, generation: Generation) -> bytes:
        if not self._request.streams_usage:
            return DONE
        return self._chunk([], generation.usage(), generation.choices[0].timings()) + DONE

    def whole(self, generation: Generation) -> wire.ChatCompletion:
        logprobs = bool(self._request.logprobs)
        choices = [_whole_choice(choice, self._said[choice.index], logprobs) for choice in generation.choices]
        return wire.ChatCompletion(*self._heading, choices, generation.usage(), generation.choices[0].timings())

    def _chunk(
        self, choices: list[ChunkChoice], usage: TokenUsage | None = None, timings: Timings | None = None
    ) -> bytes:
        return event(wire.ChatCompletionChunk(*self._heading, choices, usage, timings))


def _whole_choice(choice: Choice, said: Transcript, with_logprobs: bool) -> wire.ChatChoice:
    content = "".join(delta.text for delta in said.deltas if isinstance(delta, Content))
    reasoning = "".join(delta.text for delta in said.deltas if isinstance(delta, Reasoning))
    starts = [delta for delta in said.deltas if isinstance(delta, CallStart)]
    arguments: dict[int, list[str]] = {start.index: [] for start in starts}
    for delta in said.deltas:
        if isinstance(delta, CallArguments):
            arguments[delta.index].append(delta.text)
    calls = [
        wire.ChatToolCall(id=start.id, function=wire.FunctionCall(start.name, "".join(arguments[start.index])))
        for start in starts
    ]
    message = wire.AnswerMessage(None if calls and not content else content, reasoning or None, calls or None)
    logprobs = _logprobs(said.tokens) if with_logprobs else None
    return wire.ChatChoice(choice.index, message, logprobs, _finish_reason(choice))


def _message_delta(delta: Delta) -> MessageDelta:
    match delta:
        case Content():
            return MessageDelta(content=delta.text)
        case Reasoning():
            return MessageDelta(reasoning_content=delta.text)
        case CallStart():
            start = wire.ToolCallDelta(delta.index, wire.FunctionDelta("", delta.name), delta.id, "function")
            return MessageDelta(tool_calls=[start])
        case CallArguments():
            return MessageDelta(tool_calls=[wire.ToolCallDelta(delta.index, wire.FunctionDelta(delta.text))])


def _logprobs(tokens: list[Token]) -> wire.ChatLogprobs:
    return wire.ChatLogprobs(list(map(token_logprob, tokens)))


def _finish_reason(choice: Choice) -> wire.FinishReason | None:
    """A call that the token limit cut off stays "length", so that no client runs it."""
    return "tool_calls" if choice.called_tools and choice.finish == "stop" else choice.finish
