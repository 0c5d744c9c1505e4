"""/api/chat and /api/generate: from their requests to prompts."""

import re
import time
from array import array
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from fitserve.api import limits
from fitserve.api.dialects.common import arguments_text, picture_from_base64, picture_from_url
from fitserve.api.dialects.ollama.formatters import ChatFormatter, GenerateFormatter, OllamaFormatter
from fitserve.api.dialects.ollama.keep_alive import load_or_unload, parse_keep_alive, wish_to_keep
from fitserve.api.dialects.ollama.wire import (
    OllamaChatRequest,
    OllamaError,
    OllamaGenerateRequest,
    OllamaMessage,
    OllamaParams,
    OllamaResponse,
    OllamaToolCall,
)
from fitserve.api.dialects.openai.chat import to_tool
from fitserve.api.dialects.unsupported import CONVERSATION, refused_in
from fitserve.api.errors import ApiError
from fitserve.api.generation import GenerationRequest, generate
from fitserve.api.http.events import JSON_LINES
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.params import CompletionParams, GenerationParams, check_token_ids
from fitserve.api.prompts import infill_prompt, raw_grammar, render_chat, tokenize_input
from fitserve.chat import Conversation, Message, Tool, ToolCall
from fitserve.protocol.sampling import INT32_MAX, SAMPLING_FIELDS
from fitserve.protocol.tokens import Clip, Media
from fitserve.supervisor.interface import Model
from fitserve.worker.intake.calls import PreparedPrompts

AUDIO_FILE = re.compile(rb"RIFF....WAVE|ID3|\xff[\xe0-\xff]|fLaC|OggS", re.DOTALL)  # how each format starts
RAW_TEMPLATE = "{{.Prompt}}"


class Options(GenerationParams, kw_only=True):
    """Checks the values of `options`. Those for loading, such as `num_ctx`, are left to the planner."""

    num_predict: int | None = None


@model_route(
    "/api/chat",
    OllamaChatRequest,
    OllamaResponse,
    events=OllamaResponse,
    media_type=JSON_LINES,
    unsupported=refused_in(OllamaChatRequest, CONVERSATION),
    error=OllamaError,
)
async def ollama_chat(body: OllamaChatRequest, ctx: RequestContext) -> object:
    """Answer a conversation, as Ollama does."""

    def build() -> Conversation:
        tools = [to_tool(tool.function) for tool in body.tools or ()]
        return _conversation(body, list(_to_messages(body.messages or [])), tools)

    formatter = ChatFormatter(ctx, body)
    if not body.messages:
        return await _answer_empty(ctx, body, formatter)
    return await _answer(ctx, body, formatter, lambda model: render_chat(ctx, model, build))


@model_route(
    "/api/generate",
    OllamaGenerateRequest,
    OllamaResponse,
    events=OllamaResponse,
    media_type=JSON_LINES,
    unsupported=refused_in(OllamaGenerateRequest, CONVERSATION),
    error=OllamaError,
)
async def ollama_generate(body: OllamaGenerateRequest, ctx: RequestContext) -> object:
    """Answer one prompt, as Ollama does: through the chat template, or raw."""
    formatter = GenerateFormatter(ctx, body)
    if not (body.prompt or body.suffix or body.images):
        return await _answer_empty(ctx, body, formatter)
    if body.template and "".join(body.template.split()) != RAW_TEMPLATE:
        message = "`template` is not supported. Send the whole prompt with `raw`, or serve with --chat-template-file."
        raise ApiError(message, code="unsupported_parameter", param="template")
    is_raw = body.raw or body.template or body.suffix
    prepare = _prepare_raw if is_raw else _prepare_turn
    return await _answer(ctx, body, formatter, partial(prepare, ctx, body))


async def _answer(
    ctx: RequestContext,
    body: OllamaParams,
    formatter: OllamaFormatter,
    prepare_prompts: Callable[[Model], Awaitable[PreparedPrompts]],
) -> object:
    keep_alive = parse_keep_alive(body.keep_alive)
    _apply_options(body)

    def on_loaded(model: Model) -> Awaitable[PreparedPrompts]:
        formatter.loaded_at = time.monotonic()
        wish_to_keep(ctx, model.id, keep_alive)
        return prepare_prompts(model)

    request = GenerationRequest(
        params=body,
        prepare_prompts=on_loaded,
        max_tokens=body.max_tokens if body.max_tokens and body.max_tokens > 0 else None,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    return await generate(ctx, request, formatter)


async def _answer_empty(ctx: RequestContext, body: OllamaParams, formatter: OllamaFormatter) -> OllamaResponse:
    reason = await load_or_unload(ctx, body.model, parse_keep_alive(body.keep_alive))
    return replace(formatter.chunk(), done=True, done_reason=reason)


def _apply_options(body: OllamaParams) -> None:
    """Move `options` and `think` into the fields that every dialect has."""
    sent = dict(body.options or {})
    names = [name for name in (*SAMPLING_FIELDS, "seed", "stop", "num_predict") if sent.get(name) is not None]
    for name in names:
        try:
            options = msgspec.convert({name: sent[name]}, Options, strict=False)  # clients write 40 as 40.0
        except msgspec.ValidationError as error:
            problem = str(error).partition(" - at ")[0]
            raise ApiError(f"Invalid `options.{name}`: {problem}. See /docs.", param=f"options.{name}") from None
        if options.num_predict is None:
            setattr(body, name, getattr(options, name))
        else:
            body.max_tokens = min(options.num_predict, INT32_MAX)

    body.stream = body.stream is not False
    if isinstance(body.think, bool):
        body.enable_thinking = body.think
    elif body.think:
        body.reasoning_effort = body.think


# Conversations


def _conversation(body: OllamaParams, messages: list[Message], tools: list[Tool]) -> Conversation:
    return Conversation(
        messages=messages,
        tools=tools,
        schema=body.schema,
        reasoning_effort=body.effort,
        template_kwargs=body.template_kwargs,
    )


def _to_messages(messages: list[OllamaMessage]) -> Iterator[Message]:
    """Most clients send no ids, which some templates need. So each call gets one, and each result that of its call."""
    unanswered: dict[str, str] = {}  # the name of each call, by its id
    for index, message in enumerate(messages):
        role = message.role.lower()
        content = _content(message.content, message.images)
        if role == "tool":
            call_id = _call_answered_by(message, unanswered)
            unanswered.pop(call_id, None)
            yield Message(role, content, tool_call_id=call_id, name=message.tool_name)
            continue
        calls = [_to_call(call, f"call_{index}_{number}") for number, call in enumerate(message.tool_calls or ())]
        if len(calls) > limits.TOOLS:
            raise ApiError(f"A message has over {limits.TOOLS:,} tool calls. Send fewer.", param="messages")
        if role != "system":
            unanswered = {call.id: call.name for call in calls}
        yield Message(role, content, reasoning=message.thinking, tool_calls=calls)


def _call_answered_by(result: OllamaMessage, unanswered: dict[str, str]) -> str:
    if result.tool_call_id and result.tool_call_id in unanswered:
        return result.tool_call_id
    for call_id, name in unanswered.items():
        if name == result.tool_name:
            return call_id
    return next(iter(unanswered), "")


def _to_call(call: OllamaToolCall, default_id: str) -> ToolCall:
    return ToolCall(call.id or default_id, call.function.name, arguments_text(call.function.arguments))


def _content(text: str | None, images: list[str] | None) -> str | list[str | Media] | None:
    """The pictures come before the text, as in Ollama, whose clients send audio among them."""
    if not images:
        return text
    pictures = [
        picture_from_url(image) if image.startswith("data:") else picture_from_base64(image) for image in images
    ]
    media = [Clip(picture.data) if AUDIO_FILE.match(picture.data) else picture for picture in pictures]
    return [*media, text or ""]


# The prompts of /api/generate


async def _prepare_turn(ctx: RequestContext, body: OllamaGenerateRequest, model: Model) -> PreparedPrompts:
    async def render(*history: Message) -> PreparedPrompts:
        def build() -> Conversation:
            system = [Message("system", body.system)] if body.system else []
            return _conversation(body, [*history, *system, Message("user", _content(body.prompt, body.images))], [])

        return await render_chat(ctx, model, build)

    if not body.context:
        return await render()

    # `context` ends with an answer. What the template writes after any answer is what two such prompts end with.
    check_token_ids(body.context, model.info, "context")
    one = await render(Message("user", "?"), Message("assistant", "a"))
    other = await render(Message("user", "?"), Message("assistant", "b"))
    (prompt,) = one.prompts
    from_the_end = zip(reversed(prompt.ids), reversed(other.prompts[0].ids), strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], from_the_end))
    ending = prompt.ids[len(prompt.ids) - shared :]
    return one._replace(prompts=[replace(prompt, ids=array("i", [*body.context, *ending]), marks=[])])


async def _prepare_raw(ctx: RequestContext, body: OllamaGenerateRequest, model: Model) -> PreparedPrompts:
    if body.images:
        raise ApiError("`images` need the chat template. Leave out `raw`, `template` and `suffix`.", param="images")
    if body.context or (body.raw and body.system):
        raise ApiError("A raw prompt cannot go with `system` or `context`. Write them into it.", param="raw")
    grammar = await raw_grammar(ctx, model, CompletionParams(json_schema=body.schema))
    if body.suffix:
        prompt = await infill_prompt(ctx, model, [body.prompt or ""], body.suffix)
    else:
        prompt = await tokenize_input(ctx, model, body.prompt or "", "prompt", trusted=True)
    return PreparedPrompts([prompt], grammar)
