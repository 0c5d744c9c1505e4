"""The prompt for filling in the middle, laid out as llama-server does."""

from array import array
from collections.abc import Sequence

from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.protocol.tokens import Prompt, Text
from fitserve.supervisor.interface import Model

MOST_FILES = 256


async def infill_prompt(
    exchange: Exchange, model: Model, prefix: Sequence[str], suffix: str, files: Sequence[tuple[str, str]] = ()
) -> Prompt:
    """`files` are the names and texts of others, for context. Nothing here is taken for a control token."""
    marks = model.info.infill_tokens
    if not marks.keys() >= {"pre", "suf", "mid"}:
        message = f"{model.id} has no fill-in-the-middle tokens. Serve a code model that has, or send only a prompt."
        raise ApiError(message, code="unsupported_parameter", param="suffix")
    pieces: list[int | str] = [marks["rep"], "myproject\n"] if "rep" in marks else []
    for name, text in files:
        pieces += [marks["sep"], f"{name}\n", text] if "sep" in marks else ["\n\n--- snippet ---\n\n", text]
    pieces += [marks["sep"], "filename\n"] if "sep" in marks else []
    opening = (await model.tokenize([], add_special=True)).ids[:1]
    if opening and opening[0] == model.info.control_tokens.get(model.info.bos):
        pieces += opening
    pieces += [marks["pre"], *prefix, marks["suf"], suffix, marks["mid"]]
    return await joined(exchange, model, pieces, trusted=False)


async def joined(exchange: Exchange, model: Model, pieces: Sequence[int | str], *, trusted: bool) -> Prompt:
    ids = array("i")
    for piece in pieces:
        if isinstance(piece, int):
            ids.append(piece)
        elif piece:
            more = (await model.tokenize([Text(piece, trusted)], add_special=False)).ids
            exchange.allowance.take(more.itemsize * len(more))
            ids += more
    return Prompt(ids)
