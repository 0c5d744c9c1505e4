"""Builds a response item by item, and the events that tell of each step."""

import secrets
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from fitserve.api.conversation.dialect import Inquiry, Writer
from fitserve.api.conversation.tools import arguments_object
from fitserve.api.dialects.responses import wire
from fitserve.api.dialects.responses.tools import SEARCH, Toolbox
from fitserve.api.dialects.responses.wire import (
    CallItem,
    CustomCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    SearchCallItem,
)
from fitserve.api.errors import ApiError
from fitserve.api.events import named_event
from fitserve.api.exchange import Exchange
from fitserve.api.generation import Choice, Generation
from fitserve.api.wire.common import TokenLogprob, token_logprob
from fitserve.chat import FREE_TEXT, CallArguments, CallStart, Content, Delta, Reasoning
from fitserve.protocol.tokens import Token


class ResponseWriter(Writer):
    keeps_streams = True

    def __init__(self, response: wire.Response, toolbox: Toolbox, inquiry: Inquiry, exchange: Exchange) -> None:
        self.response, self._toolbox, self._exchange = response, toolbox, exchange
        self._streaming, self._with_logprobs = bool(inquiry.fields.stream), inquiry.logprobs is not None
        self._events: list[bytes] = []
        self._sequence = 0
        self._item: OutputItem | None = None
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []  # of tokens whose text is still held back

    def begin(self, generation: Generation) -> bytes:
        sampling = generation.order.sampling
        self.response.temperature, self.response.top_p = sampling.temperature, sampling.top_p
        self._create()
        self._emit("response.in_progress", response=self.response)
        return self._take_events()

    def keep_alive(self) -> bytes:
        """Only an event resets Codex's idle timer. It leaves out what could be large."""
        self._create()
        if self.response.status == "in_progress":
            self._emit("response.in_progress", response=replace(self.response, instructions=None, tools=[], output=[]))
        return super().keep_alive() + self._take_events()

    def add(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        self._logprobs += map(token_logprob, tokens if self._with_logprobs else ())
        for delta in deltas:
            match delta:
                case Content(text):
                    self._add_content(text)
                case Reasoning(text):
                    if not isinstance(self._item, ReasoningItem):
                        self._open(ReasoningItem(_item_id("rs")))
                    self._add_text("response.reasoning_text.delta", text, content_index=0)
                case CallStart():
                    self._open(self._call_item(delta))
                case CallArguments(text=text) if isinstance(self._item, CallItem):
                    self._add_text("response.function_call_arguments.delta", text)
                case CallArguments(text=text) if isinstance(self._item, CustomCallItem | SearchCallItem):
                    self._texts.append(text)
        if deltas:
            self._logprobs = []
        return self._take_events()

    def end(self, generation: Generation) -> bytes:
        usage, cut_off = generation.usage(), generation.choices[0].finish == "length"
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
        return self._take_events()

    def whole(self, generation: Generation) -> wire.Response:
        return self.response

    def failure(self, error: ApiError) -> bytes:
        """Some clients watch for `response.failed`; the openai package raises on an event that has an `error`."""
        detail = error.body.error
        self._create()
        self._close("incomplete")
        self.response.status, self.response.error = "failed", wire.ResponseError("server_error", detail.message)
        if error.status < 429:
            overflow = detail.code == "context_length_exceeded"
            self.response.error.code = "context_length_exceeded" if overflow else "invalid_prompt"
        self._emit("response.failed", response=self.response)
        self._emit("error", code=detail.code, message=detail.message, error=detail)
        return self._take_events()

    def _create(self) -> None:
        self.response.model = self._exchange.model_id
        if not self._sequence:
            self._emit("response.created", response=self.response)

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _call_item(self, start: CallStart) -> OutputItem:
        if not (found := self._toolbox.find(start.name)):
            return CallItem(_item_id("fc"), start.id, start.name)
        if found.tool.type == SEARCH:
            return SearchCallItem(_item_id("tsc"), start.id)
        kind, prefix = (CustomCallItem, "ctc") if found.tool.type == "custom" else (CallItem, "fc")
        return kind(_item_id(prefix), start.id, found.tool.name or "", found.namespace or UNSET)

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
            case CallItem() | CustomCallItem() | SearchCallItem():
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
        elif isinstance(item, CustomCallItem):
            given = arguments_object(text).get(FREE_TEXT)
            item.input = given if isinstance(given, str) else text
            self._emit_in_item("response.custom_tool_call_input.delta", delta=item.input)
            self._emit_in_item("response.custom_tool_call_input.done", input=item.input)
        elif isinstance(item, SearchCallItem):
            item.arguments = arguments_object(text)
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
            self._events.append(
                named_event(kind, wire.ResponseEvent(type=kind, sequence_number=self._sequence, **fields))
            )
            self._sequence += 1


def _item_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
