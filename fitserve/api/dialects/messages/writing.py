"""Builds a message block by block, and the events that tell of each step."""

from typing import Any

from fitserve.api.conversation.dialect import Inquiry, Writer
from fitserve.api.conversation.tools import arguments_object
from fitserve.api.dialects.messages import wire
from fitserve.api.dialects.messages.errors import MessagesError
from fitserve.api.dialects.messages.wire import Block, TextBlock, ThinkingBlock, ToolUseBlock
from fitserve.api.errors import ApiError
from fitserve.api.events import named_event
from fitserve.api.exchange import Exchange
from fitserve.api.generation import Choice, Generation
from fitserve.chat import CallArguments, CallStart, Content, Delta, Reasoning
from fitserve.protocol.tokens import Token

DELTAS = {
    TextBlock: ("text_delta", "text"),
    ThinkingBlock: ("thinking_delta", "thinking"),
    ToolUseBlock: ("input_json_delta", "partial_json"),
}


class MessageWriter(Writer):
    def __init__(self, inquiry: Inquiry, exchange: Exchange) -> None:
        self._streaming, self._max_tokens = bool(inquiry.fields.stream), inquiry.max_tokens
        self._exchange = exchange
        self._generation: Generation | None = None
        self._started = False
        self._blocks: list[Block] = []
        self._texts: list[list[str]] = []  # of each block, unless it is streamed

    @property
    def _heading(self) -> tuple[str, str]:
        return f"msg_{self._exchange.id}", self._exchange.model_id

    def begin(self, generation: Generation) -> bytes:
        """`message_start` waits for the first token if it can, to say how much of the prompt was reused."""
        self._generation = generation
        return b""

    def keep_alive(self) -> bytes:
        return self._start() + super().keep_alive() + self._event("ping")

    def add(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        events = [self._start()]
        for delta in deltas:
            last = self._blocks[-1] if self._blocks else None
            match delta:
                case CallStart():
                    events.append(self._open(ToolUseBlock(delta.id, delta.name)))
                    continue
                case Content() if not isinstance(last, TextBlock):
                    events.append(self._open(TextBlock()))
                case Reasoning() if not isinstance(last, ThinkingBlock):
                    events.append(self._open(ThinkingBlock()))
                case CallArguments() if not isinstance(last, ToolUseBlock):
                    continue
            events.append(self._add_text(delta.text))
        return b"".join(events)

    def end(self, generation: Generation) -> bytes:
        (choice,) = generation.choices
        stop = {"stop_reason": self._stop_reason(choice), "stop_sequence": choice.stop_string}
        return (
            self._close() + self._event("message_delta", delta=stop, usage=self._usage()) + self._event("message_stop")
        )

    def whole(self, generation: Generation) -> wire.AssistantMessage:
        (choice,) = generation.choices
        for block, text in zip(self._blocks, map("".join, self._texts), strict=True):
            match block:
                case TextBlock():
                    block.text = text
                case ThinkingBlock():
                    block.thinking = text
                case ToolUseBlock():
                    block.input = arguments_object(text)
        stop = self._stop_reason(choice), choice.stop_string
        return wire.AssistantMessage(*self._heading, self._usage(), "assistant", self._blocks, *stop)

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", MessagesError.of(error))

    def _start(self) -> bytes:
        if self._started:
            return b""
        self._started = True
        return self._event("message_start", message=wire.AssistantMessage(*self._heading, self._usage()))

    def _open(self, block: Block) -> bytes:
        closed = self._close()
        self._blocks.append(block)
        self._texts.append([])
        return closed + self._event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _add_text(self, text: str) -> bytes:
        if not self._streaming:
            self._texts[-1].append(text)
        kind, field = DELTAS[type(self._blocks[-1])]
        return self._event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, field: text})

    def _close(self) -> bytes:
        return self._event("content_block_stop", index=len(self._blocks) - 1) if self._blocks else b""

    def _usage(self) -> wire.MessageUsage:
        if not self._generation:
            return wire.MessageUsage(0, 0, 0)
        usage = self._generation.usage()
        cached = usage.prompt_tokens_details.cached_tokens
        return wire.MessageUsage(usage.prompt_tokens - cached, usage.completion_tokens, cached)

    def _stop_reason(self, choice: Choice) -> wire.StopReason:
        """A call that was cut off is no `tool_use`, so that no client runs it."""
        if choice.finish == "length":
            return "max_tokens" if choice.token_count == self._max_tokens else "model_context_window_exceeded"
        return "stop_sequence" if choice.stop_string else "tool_use" if choice.called_tools else "end_turn"

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(kind, wire.MessageEvent(type=kind, **fields)) if self._streaming else b""
