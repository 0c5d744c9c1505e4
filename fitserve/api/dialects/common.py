"""What several dialects need: tools, media, the turns of a history, logprobs, and a model's settings."""

import base64
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.api.http.request import RequestContext
from fitserve.api.params import JsonObject
from fitserve.chat import CallArguments, CallStart, Content, Delta, Message, NamedTool, Tool, ToolCall
from fitserve.fit.settings import Settings
from fitserve.protocol.status import ModelStatus
from fitserve.protocol.tokens import Alternative, Clip, Picture, Token

ToolName = Annotated[str, Meta(min_length=1, max_length=256)]
ToolMode = Literal["auto", "none", "required"] | NamedTool
Parameters = JsonObject | tuple[()]  # PHP and Lua write {} as []

MAX_DATA_URL_HEADER = 200
MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it


# Tools


def keep_allowed_tools(tools: list[Tool], allowed: set[str]) -> list[Tool]:
    if unknown := allowed - {tool.name for tool in tools}:
        raise ApiError(f"`tool_choice` allows {min(unknown)!r}, which is not in `tools`.", param="tool_choice")
    return [tool for tool in tools if tool.name in allowed]


def log_server_tools(ctx: RequestContext, tool_types: Iterable[str]) -> None:
    """Say once of each tool that only its provider can run, such as web search, that the model is not offered it."""
    for tool_type in tool_types:
        ctx.server.log_once(f"left the tool {tool_type} out of the prompt: only its provider can run it")


def parse_arguments(text: str) -> JsonObject:
    """A call's arguments as an object. It is empty for a call that is malformed or was cut short."""
    try:
        arguments = json.loads(text, strict=False)  # models leave new lines unescaped
        msgspec.json.encode(arguments)  # fails now, and not in the response, on half an emoji
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def arguments_text(arguments: JsonObject | str | None) -> str:
    """The arguments of a call in a history, which clients send as JSON text or as an object."""
    if isinstance(arguments, str):
        return arguments or "{}"
    return msgspec.json.encode(arguments or {}).decode()


def whole_calls(deltas: list[Delta]) -> list[ToolCall]:
    arguments: defaultdict[int, list[str]] = defaultdict(list)
    for delta in deltas:
        if isinstance(delta, CallArguments):
            arguments[delta.index].append(delta.text)
    starts = [delta for delta in deltas if isinstance(delta, CallStart)]
    return [ToolCall(start.id, start.name, "".join(arguments[start.index])) for start in starts]


def describe_found_tools(tools: Sequence[Tool]) -> str:
    """The result of a search for tools. Adding them to the list of tools would change the start of the prompt."""
    lines = []
    for tool in tools:
        fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        lines.append(f"You can now call this tool: {msgspec.json.encode(fields).decode()}")
    return "\n".join(lines)


# Pictures, audio and files. An intake process decodes the first two later, and checks their pixels and their length.


def picture_from_url(url: str) -> Picture:
    return picture_from_base64(_data_in_url(url, "image", "image/png"))


def picture_from_base64(text: str) -> Picture:
    data = _from_base64(text, "An image's")
    if len(data) > limits.PICTURE_BYTES:
        raise ApiError(f"An image is over the limit of {limits.PICTURE_BYTES // limits.MIB} MiB. Scale it down.")
    return Picture(data)


def clip_from_text(text: str) -> Clip:
    """Clients send base64 bare, or in a `data:` URL."""
    is_url = ":" in text[:MAX_DATA_URL_HEADER]
    return clip_from_file(_from_base64(_data_in_url(text, "audio", "audio/wav") if is_url else text, "An audio file's"))


def clip_from_file(data: bytes) -> Clip:
    if len(data) > limits.CLIP_BYTES:
        limit = limits.CLIP_BYTES // limits.MIB
        raise ApiError(f"An audio file is over the limit of {limit} MiB. Compress it as MP3, or send it in parts.")
    return Clip(data)


def _data_in_url(url: str, kind: str, example_type: str) -> str:
    comma = url.find(",", 0, MAX_DATA_URL_HEADER)
    header = url[: comma + 1].lower()
    if not header.startswith("data:") or not header.endswith(";base64,"):
        advice = f"Send the {kind} as `data:{example_type};base64,...`."
        raise ApiError(f"This server fetches no URLs and opens no files. {advice}")
    return url[comma + 1 :]


def _from_base64(text: str, whose: str) -> bytes:
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ApiError(f"{whose} data is not valid base64. Encode the file again, with padding.") from None


def text_of_file(name: str | None, data: str | None) -> str:
    """An attached text file under its name. `data` is base64, or a data: URL of that."""
    refusal = ApiError("This server reads only text files in UTF-8, sent as base64 `file_data`. Send the text.")
    try:
        text = base64.b64decode("".join((data or "").rpartition(",")[2].split()), validate=True).decode("utf-8-sig")
    except ValueError:
        raise refusal from None
    if not data or text.startswith("%PDF-") or "\0" in text:
        raise refusal
    return f"{name}\n{text}" if name else text


# History


def merge_assistant_turns(messages: Iterable[Message]) -> list[Message]:
    """Join reasoning, text and calls that came as separate items into the one turn that a chat template expects."""
    turns: list[Message] = []
    for message in messages:
        if turns and _is_same_turn(turns[-1], message):
            last = turns[-1]
            last.tool_calls.extend(message.tool_calls)
            turns[-1] = replace(last, content=last.content or message.content)
        else:
            turns.append(message)
    return turns


def _is_same_turn(last: Message, message: Message) -> bool:
    """New reasoning begins a new turn, and so does a second text."""
    if last.role != "assistant" or message.role != "assistant":
        return False
    return not message.reasoning and not (last.content and message.content)


# Output


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def token_logprob(token: Token) -> TokenLogprob:
    top = [TopLogprob(piece_text(other), finite_logprob(other), list(other.piece)) for other in token.alternatives]
    return TokenLogprob(piece_text(token), finite_logprob(token), list(token.piece), top)


def finite_logprob(token: Token | Alternative) -> float:
    return MIN_LOGPROB if token.logprob is None else max(MIN_LOGPROB, token.logprob)


def piece_text(token: Token | Alternative) -> str:
    """A token's text. Part of a character is escaped, so that different tokens keep different names."""
    return token.piece.decode(errors="backslashreplace")


def content_of(deltas: list[Delta]) -> str:
    return "".join([delta.text for delta in deltas if isinstance(delta, Content)])


# Models


def settings_in_force(status: ModelStatus) -> Settings | None:
    """The settings of a loaded model. They stay shown while it is reloaded, since it still takes requests."""
    return status.effective if status.state in ("ready", "refitting", "recovering", "unloading") else None
