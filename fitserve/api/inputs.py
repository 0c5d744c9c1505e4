"""Prompts that come as texts or as token ids."""

from array import array
from collections.abc import Iterable
from typing import cast

from fitserve.api.errors import ApiError
from fitserve.api.wire.common import Inputs
from fitserve.messages import ModelInfo, Prompt, Text
from fitserve.supervisor.serving import ServedModel

Input = str | list[int]


def split_inputs(inputs: Inputs, param: str) -> list[Input]:
    if isinstance(inputs, str):
        return [inputs]
    kinds = set(map(type, inputs))
    if kinds == {int}:
        return [cast(list[int], inputs)]
    if int in kinds:
        raise ApiError(f"`{param}` mixes token ids with other things. Put each input's ids in a list.", param=param)
    return cast(list[Input], inputs)


async def to_prompt(model: ServedModel, given: Input, param: str, *, trusted: bool) -> Prompt:
    if isinstance(given, str):
        return await model.tokenize([Text(given, trusted)], add_special=True)
    check_token_ids(given, model.info, param)
    return Prompt(array("i", given))


async def to_text(model: ServedModel, given: Input) -> str:
    return given if isinstance(given, str) else b"".join(await model.detokenize(given)).decode(errors="replace")


def check_token_ids(ids: Iterable[int], info: ModelInfo, param: str) -> None:
    if (largest := max(ids, default=0)) >= info.vocab_size:
        message = f"`{param}` has token id {largest}, but this model's ids run from 0 to {info.vocab_size - 1}."
        raise ApiError(message, param=param)
