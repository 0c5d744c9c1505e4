"""Builds a response item by item, and the events that tell of each step."""

import secrets
from typing import Any

from fitserve.api.errors import ApiError
from fitserve.api.events import event
from fitserve.api.wire import responses as wire
from fitserve.api.wire.common import TokenLogprob, TokenUsage
from fitserve.api.wire.responses import CallItem, MessageItem, OutputItem, ReasoningItem
from fitserve.chat import CallArguments, CallStart, Content, Delta, Reasoning


class ResponseWriter:
    def __init__(self, response: wire.Response, *, streaming: bool) -> None:
        self.response = response
        self._streaming = streaming
        self._events: list[bytes] = []
        self._sequence = 0
        self._item: OutputItem | None = None
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []  # of tokens whose text is still held back
        self._emit("response.created", response=response)
        self._emit("response.in_progress", response=response)

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def add(self, deltas: list[Delta], logprobs: list[TokenLogprob]) -> None:
        self._logprobs += logprobs
        for delta in deltas:
            match delta:
                case Content(text):
                    self._add_content(text)
                case Reasoning(text):
                    if not isinstance(self._item, ReasoningItem):
                        self._open(ReasoningItem(_item_id("rs")))
                    self._add_text("response.reasoning_text.delta", text, content_index=0)
                case CallStart():
                    self._open(CallItem(_item_id("fc"), delta.id, delta.name))
                case CallArguments():
                    self._add_text("response.function_call_arguments.delta", delta.text)
        if deltas:
            self._logprobs = []

    def finish(self, usage: TokenUsage, *, cut_off: bool) -> None:
        if not self.response.output:
            self._open(MessageItem(_item_id("msg")))
        self.response.status = status = "incomplete" if cut_off else "completed"
        self._close("incomplete" if cut_off else "completed")
        if cut_off:
            self.response.incomplete_details = wire.IncompleteDetails("max_output_tokens")
        cached = usage.prompt_tokens_details.cached_tokens
        self.response.usage = wire.ResponseUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.total_tokens,
            wire.InputDetails(cached, cache_write_tokens=0),
            usage.completion_tokens_details,
        )
        self._emit(f"response.{status}", response=self.response)

    def describe_failure(self, error: ApiError) -> bytes:
        """Some clients watch for `response.failed`; the openai package raises on an event that has an `error`."""
        detail = error.body.error
        self._close("incomplete")
        self.response.status = "failed"
        self.response.error = wire.ResponseError(
            "invalid_prompt" if error.status < 500 else "server_error", detail.message
        )
        self._emit("response.failed", response=self.response)
        self._emit("error", code=detail.code, message=detail.message, error=detail)
        return self.take_events()

    def _add_content(self, text: str) -> None:
        item = self._item
        if not isinstance(item, MessageItem):
            self._open(item := MessageItem(_item_id("msg")))
        item.content[0].logprobs += self._logprobs
        self._add_text("response.output_text.delta", text, content_index=0, logprobs=self._logprobs)
        self._logprobs = []

    def _add_text(self, kind: str, text: str, **fields: Any) -> None:
        self._texts.append(text)
        self._emit_in_item(kind, delta=text, **fields)

    def _open(self, item: OutputItem) -> None:
        self._close("completed")
        self._emit("response.output_item.added", output_index=len(self.response.output), item=item)
        self._item = item
        self.response.output.append(item)
        match item:
            case CallItem():
                return
            case MessageItem():
                item.content.append(wire.OutputText())
            case ReasoningItem():
                item.content.append(wire.ReasoningText())
        self._emit_in_item("response.content_part.added", content_index=0, part=item.content[0])

    def _close(self, status: wire.ItemStatus) -> None:
        if (item := self._item) is None:
            return
        item.status, text = status, "".join(self._texts)
        if isinstance(item, CallItem):
            item.arguments = text
            self._emit_in_item("response.function_call_arguments.done", name=item.name, arguments=text)
        else:
            part = item.content[0]
            part.text = text
            if isinstance(part, wire.OutputText):
                self._emit_in_item("response.output_text.done", content_index=0, text=text, logprobs=part.logprobs)
            else:
                self._emit_in_item("response.reasoning_text.done", content_index=0, text=text)
            self._emit_in_item("response.content_part.done", content_index=0, part=part)
        self._emit("response.output_item.done", output_index=len(self.response.output) - 1, item=item)
        self._item, self._texts = None, []

    def _emit_in_item(self, kind: str, **fields: Any) -> None:
        output = self.response.output
        self._emit(kind, item_id=output[-1].id, output_index=len(output) - 1, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        """Encoded at once, because the items change afterwards."""
        if self._streaming:
            data = event(wire.ResponseEvent(type=kind, sequence_number=self._sequence, **fields))
            self._events.append(b"event: %b\n%b" % (kind.encode(), data))
            self._sequence += 1


def _item_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
