"""Turns what a request sends into token ids: a conversation, raw texts and ids, or the parts of an infill."""

from array import array
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import Annotated, cast

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.api.http.request import RequestContext
from fitserve.api.params import CompletionParams, TokenId, check_token_ids
from fitserve.chat import Conversation, Message
from fitserve.protocol.preset import Preset
from fitserve.protocol.tokens import Clip, Media, Picture, Prompt, Text
from fitserve.supervisor.interface import Model
from fitserve.worker.intake.calls import PreparedPrompts

# A conversation is built late, so that a large one can be built off the event loop.
ConversationBuilder = Callable[[], Conversation]
RawInput = str | list[int]
RawInputs = Annotated[
    str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)],
    Meta(description="A text, texts, token ids, or lists of token ids."),
]

MEDIA_COPIES = 3  # between the front and an intake process
BYTES_PER_ECHOED_CHARACTER = 8  # as a wide string, and escaped as JSON
UNSEEN_PICTURE = "[The result has an image, which this model cannot see.]"


def check_generates_text(model: Model) -> None:
    if model.info.reranks:
        raise ApiError(f"{model.id} is a reranking model and writes no text. Use /v1/rerank.", param="model")
    if model.info.shape.embedding:
        raise ApiError(f"{model.id} is an embedding model and writes no text. Use /v1/embeddings.", param="model")


# Conversations


async def render_chat(
    ctx: RequestContext, model: Model, build: ConversationBuilder, most_tokens: int | None = None
) -> PreparedPrompts:
    """Check a conversation, put it through the model's chat template, and tokenize it."""
    conversation = await check_conversation(ctx, model, build)
    media_bytes = MEDIA_COPIES * _size_of(_media_in(conversation))
    ctx.memory.reserve(media_bytes)
    rendered = await model.render(conversation, most_tokens=most_tokens)
    ctx.memory.release(media_bytes)

    (prompt,) = rendered.prompts
    ctx.memory.reserve(prompt.ids.itemsize * len(prompt.ids) + _size_of(prompt.media))
    ctx.memory.reserve(len(rendered.grammar or ""))
    _log_relaxed_keywords(ctx, rendered.relaxed)
    return rendered


async def tokenize_chat(ctx: RequestContext, model: Model, build: ConversationBuilder) -> Prompt:
    """The prompt of a conversation, whether or not it fits the context."""
    prepared = await render_chat(ctx, model, build, limits.TOKENIZED)
    return prepared.prompts[0]


async def count_prompt_tokens(ctx: RequestContext, model_name: str | None, build: ConversationBuilder) -> int:
    async with ctx.lease(model_name) as model:
        prompt = await tokenize_chat(ctx, model, build)
        ctx.prompt_tokens = len(prompt.ids)
        return len(prompt.ids)


async def check_conversation(ctx: RequestContext, model: Model, build: ConversationBuilder) -> Conversation:
    """Build a conversation, apply the model's configuration to it, and hold it to the limits."""
    check_generates_text(model)
    sees_pictures = model.info.shape.sees_pictures

    def build_and_check() -> Conversation:
        conversation = _with_template_defaults(_with_opening(build(), model.preset), model.preset)
        if model.preset.prefill_assistant and conversation.may_prefill:
            conversation = _with_assistant_prefill(conversation)
        _check_schema_size([conversation.tools, conversation.schema, conversation.gbnf])
        if not sees_pictures and _replace_pictures_in_tool_results(conversation):
            ctx.server.log_once(f"{model.id} cannot see images, so those in tool results become a note")
        _check_media(_media_in(conversation), model)
        return conversation

    return await ctx.compute(build_and_check)


def _with_opening(conversation: Conversation, preset: Preset) -> Conversation:
    """Begin with the preset's system prompt, unless the conversation has its own, and then its opening turns."""
    if not (conversation.is_a_chat and conversation.messages):
        return conversation
    system = list(takewhile(lambda message: message.role in ("system", "developer"), conversation.messages))
    turns = conversation.messages[len(system) :]
    if not system and preset.system:
        system = [Message("system", preset.system)]
    return replace(conversation, messages=[*system, *(Message(role, text) for role, text in preset.messages), *turns])


def _with_template_defaults(conversation: Conversation, preset: Preset) -> Conversation:
    defaults = dict(preset.template_kwargs)
    if preset.sampling.get("reasoning_budget") == 0:
        defaults.setdefault("enable_thinking", False)
    if conversation.reasoning_effort:  # a request that names an effort has said whether to think
        defaults.pop("reasoning_effort", None)
        defaults.pop("enable_thinking", None)
    return replace(conversation, template_kwargs=defaults | conversation.template_kwargs)


def _with_assistant_prefill(conversation: Conversation) -> Conversation:
    """Continue a last message of the assistant's, as llama-server does."""
    messages = conversation.messages
    if not messages or not _is_assistant_text(messages[-1]):
        return conversation
    if len(messages) > 1 and _is_assistant_text(messages[-2]):
        raise ApiError("The last two messages are the assistant's. Join them into one to continue.", param="messages")
    return replace(conversation, continues=True)


def _is_assistant_text(message: Message) -> bool:
    return message.role == "assistant" and not message.tool_calls


def _media_in(conversation: Conversation) -> list[Media]:
    contents = [message.content for message in conversation.messages if isinstance(message.content, list)]
    return [part for content in contents for part in content if isinstance(part, Media)]


def _size_of(media: Sequence[Media]) -> int:
    return sum(len(item.data) for item in media)


def _replace_pictures_in_tool_results(conversation: Conversation) -> bool:
    """Put a note in place of each, and return whether there were any.

    An agent sends a result again with every turn, so a refusal would end its session.
    """
    replaced = False
    for message in conversation.messages:
        if message.role != "tool" or not isinstance(message.content, list):
            continue
        for index, part in enumerate(message.content):
            if isinstance(part, Picture):
                message.content[index] = UNSEEN_PICTURE
                replaced = True
    return replaced


def _check_media(media: Sequence[Media], model: Model) -> None:
    shape = model.info.shape
    pictures = sum(isinstance(item, Picture) for item in media)
    clips = len(media) - pictures
    lack = "its projector has no encoder for that" if shape.has_projector else "it has no projector"
    if pictures and not shape.sees_pictures:
        raise ApiError(f"This model cannot see images: {lack}. Send text, or serve a vision model.")
    if clips and not shape.hears_audio:
        raise ApiError(f"This model cannot hear audio: {lack}. Serve one whose projector hears, such as Gemma 4 E2B.")
    if pictures > limits.PICTURES:
        raise ApiError(f"The request has {pictures} images, over the limit of {limits.PICTURES}. Send fewer.")
    if clips > limits.CLIPS:
        raise ApiError(f"The request has {clips} audio clips, over the limit of {limits.CLIPS}. Send fewer.")


def _check_schema_size(schemas: object) -> None:
    if len(msgspec.json.encode(schemas)) > limits.SCHEMA_BYTES:
        limit = limits.SCHEMA_BYTES // limits.MIB
        raise ApiError(f"The tools and schemas are over the limit of {limit} MiB together. Send fewer or smaller ones.")


def _log_relaxed_keywords(ctx: RequestContext, keywords: Collection[str]) -> None:
    for keyword in keywords:
        ctx.server.log_once(f"not enforcing {keyword} in a schema that is not strict, since no grammar can")


# Recordings


async def cut_recording(ctx: RequestContext, model: Model, recording: Clip) -> list[Clip]:
    """Decode an audio file, and cut it at its pauses into windows that the model takes one at a time."""
    _check_media([recording], model)
    with ctx.memory.released_afterwards():
        ctx.memory.reserve((MEDIA_COPIES - 1) * len(recording.data))  # the body has counted one
        windows = await model.cut_recording(recording)
    ctx.memory.reserve(_size_of(windows))
    return windows


# Raw prompts


def split_inputs(inputs: RawInputs, param: str) -> list[RawInput]:
    """One entry for each prompt. A flat list of ids is one prompt."""
    if isinstance(inputs, str):
        return [inputs]
    item_types = set(map(type, inputs))
    if item_types == {int}:
        return [cast(list[int], inputs)]
    if int in item_types:
        raise ApiError(f"`{param}` mixes token ids with other things. Put each input's ids in a list.", param=param)
    return cast(list[RawInput], inputs)


async def tokenize_input(ctx: RequestContext, model: Model, raw: RawInput, param: str, *, trusted: bool) -> Prompt:
    """Tokenize a text, or check token ids. Only a trusted text can yield control tokens."""
    if isinstance(raw, str):
        prompt = await model.tokenize([Text(raw, trusted)], add_special=True)
        ctx.memory.reserve(prompt.ids.itemsize * len(prompt.ids))
        return prompt
    check_token_ids(raw, model.info, param)
    return Prompt(array("i", raw))


async def join_pieces(ctx: RequestContext, model: Model, pieces: Sequence[int | str], *, trusted: bool) -> Prompt:
    """One prompt from token ids and texts. Each text is tokenized by itself, without special tokens."""
    ids = array("i")
    for piece in pieces:
        if isinstance(piece, int):
            ids.append(piece)
        elif piece:
            tokenized = await model.tokenize([Text(piece, trusted)], add_special=False)
            ctx.memory.reserve(tokenized.ids.itemsize * len(tokenized.ids))
            ids += tokenized.ids
    return Prompt(ids)


async def text_to_echo(ctx: RequestContext, model: Model, raw: RawInput, *, copies: int = 1) -> str:
    """The text of an input, with memory reserved for an answer that holds so many copies of it."""
    if isinstance(raw, str):
        ctx.memory.reserve(BYTES_PER_ECHOED_CHARACTER * copies * len(raw))
        return raw
    pieces = await model.detokenize(raw)
    ctx.memory.reserve(BYTES_PER_ECHOED_CHARACTER * copies * sum(map(len, pieces)))
    return b"".join(pieces).decode(errors="replace")


async def raw_grammar(ctx: RequestContext, model: Model, params: CompletionParams) -> str | None:
    """The grammar for the answer to a raw prompt, from the request's schema or GBNF."""
    schema = params.schema
    if schema is not None and params.grammar:
        raise ApiError("`grammar` cannot go with a schema. Leave one out.", param="grammar")
    source = params.grammar or schema
    if source is None:
        return None
    _check_schema_size(source)
    grammar, relaxed = await model.write_grammar(source, strict=params.has_strict_schema)
    _log_relaxed_keywords(ctx, relaxed)
    return grammar


async def infill_prompt(
    ctx: RequestContext, model: Model, prefix: Sequence[str], suffix: str, files: Sequence[tuple[str, str]] = ()
) -> Prompt:
    """A fill-in-the-middle prompt, laid out as llama-server does. `files` has the names and texts of other files."""
    fim = model.info.infill_tokens
    if not fim.keys() >= {"pre", "suf", "mid"}:
        message = f"{model.id} has no fill-in-the-middle tokens. Serve a code model that has, or send only a prompt."
        raise ApiError(message, code="unsupported_parameter", param="suffix")

    pieces: list[int | str] = []
    if "rep" in fim:
        pieces += [fim["rep"], "myproject\n"]
    for name, text in files:
        if "sep" in fim:
            pieces += [fim["sep"], f"{name}\n", text]
        else:
            pieces += ["\n\n--- snippet ---\n\n", text]
    if "sep" in fim:
        pieces += [fim["sep"], "filename\n"]
    special_ids = (await model.tokenize([], add_special=True)).ids
    if special_ids and special_ids[0] == model.info.control_tokens.get(model.info.bos):
        pieces.append(special_ids[0])
    pieces += [fim["pre"], *prefix, fim["suf"], suffix, fim["mid"]]
    return await join_pieces(ctx, model, pieces, trusted=False)
