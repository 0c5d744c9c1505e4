"""Prompts that come as texts or as token ids."""

from array import array
from collections.abc import Iterable
from typing import cast

from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.api.wire.common import Inputs
from fitserve.protocol.messages import ModelInfo
from fitserve.protocol.tokens import Prompt, Text
from fitserve.supervisor.interface import Model

Input = str | list[int]

TEXT_COPIES = 8  # in bytes for each character: as a wide string, and escaped as JSON


def split_inputs(inputs: Inputs, param: str) -> list[Input]:
    if isinstance(inputs, str):
        return [inputs]
    kinds = set(map(type, inputs))
    if kinds == {int}:
        return [cast(list[int], inputs)]
    if int in kinds:
        raise ApiError(f"`{param}` mixes token ids with other things. Put each input's ids in a list.", param=param)
    return cast(list[Input], inputs)


async def to_prompt(exchange: Exchange, model: Model, given: Input, param: str, *, trusted: bool) -> Prompt:
    if isinstance(given, str):
        prompt = await model.tokenize([Text(given, trusted)], add_special=True)
        exchange.allowance.take(prompt.ids.itemsize * len(prompt.ids))
        return prompt
    check_token_ids(given, model.info, param)
    return Prompt(array("i", given))


async def to_text(exchange: Exchange, model: Model, given: Input, *, times: int = 1) -> str:
    """For an answer that holds it so many times."""
    if isinstance(given, str):
        exchange.allowance.take(TEXT_COPIES * times * len(given))
        return given
    pieces = await model.detokenize(given)
    exchange.allowance.take(TEXT_COPIES * times * sum(map(len, pieces)))
    return b"".join(pieces).decode(errors="replace")


def check_token_ids(ids: Iterable[int], info: ModelInfo, param: str) -> None:
    if (largest := max(ids, default=0)) >= info.vocab_size:
        message = f"`{param}` has token id {largest}, but this model's ids run from 0 to {info.vocab_size - 1}."
        raise ApiError(message, param=param)
