"""llama-server's `samplers`: which samplers run, and in which order. Ours have its default order."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from fitserve.api.errors import ApiError
from fitserve.protocol.sampling import Sampling


class Stage(NamedTuple):
    letter: str
    names: tuple[str, ...]
    off: dict[str, Any]  # the values with which it does nothing


STAGES = (
    Stage("e", ("penalties",), {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}),
    Stage("d", ("dry",), {"dry_multiplier": 0.0}),
    Stage("s", ("top_n_sigma",), {"top_n_sigma": -1.0}),
    Stage("k", ("top_k",), {"top_k": 0}),
    Stage("y", ("typ_p", "typ"), {"typical_p": 1.0}),
    Stage("p", ("top_p", "nucleus"), {"top_p": 1.0}),
    Stage("m", ("min_p",), {"min_p": 0.0}),
    Stage("x", ("xtc",), {"xtc_probability": 0.0}),
    Stage("t", ("temperature", "temp"), {"temperature": 1.0, "dynatemp_range": 0.0}),
)
LETTERS = {name.replace("_", ""): stage.letter for stage in STAGES for name in stage.names}
LETTERS |= {"infill": "i", "adaptivep": "a", "tfsz": "f", "tfs": "f"}  # clients list the last three, which stay off
ORDER = ", ".join(stage.names[0] for stage in STAGES)


def with_only(sampling: Sampling, samplers: list[str] | str) -> Sampling:
    letters = _letters_of(samplers)
    if sampling.mirostat:  # which takes the place of the list
        return sampling
    for stage in STAGES:
        if stage.letter not in letters:
            sampling = replace(sampling, **stage.off)

    ours = [stage.letter for stage in STAGES if _does_something(stage, sampling)]
    if "i" in letters or [letter for letter in letters if letter in ours] != ours:
        message = f"`samplers` can leave samplers out, but their order is {ORDER}. Keep to it, or leave it out."
        raise ApiError(message, code="unsupported_parameter", param="samplers")
    return sampling


def _letters_of(samplers: list[str] | str) -> list[str]:
    """A mistyped name is refused, since it would turn its sampler off."""
    if isinstance(samplers, str) and set(samplers) <= set(LETTERS.values()):
        return list(samplers)
    letters = []
    for name in samplers.replace(";", " ").split() if isinstance(samplers, str) else samplers:
        if not (letter := LETTERS.get(name.lower().replace("_", "").replace("-", ""))):
            raise ApiError(f"`samplers` has the unknown name {name[:32]!r}. Use {ORDER}.", param="samplers")
        letters.append(letter)
    return letters


def _does_something(stage: Stage, sampling: Sampling) -> bool:
    if stage.letter in "sk":  # any number up to 0 turns these off
        return all(getattr(sampling, name) > 0 for name in stage.off)
    return any(getattr(sampling, name) != value for name, value in stage.off.items())
