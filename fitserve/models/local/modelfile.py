"""Read what an Ollama Modelfile gave a model: its SYSTEM, MESSAGE and PARAMETER lines, which are blobs in the store."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from fitserve.protocol.preset import Preset
from fitserve.protocol.sampling import SAMPLING_FIELDS


class Modelfile(NamedTuple):
    preset: Preset = Preset()
    left_out: tuple[str, ...] = ()  # the parameters that do not apply, such as num_gpu


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str = ""


class _Stops(msgspec.Struct):
    stop: list[str] | str | None = None


def read_modelfile(blobs: Mapping[str, Path]) -> Modelfile:
    """`blobs` are a manifest's, by their kind. Raises `OSError`, `UnicodeError` or `msgspec.DecodeError`."""
    system = blobs["system"].read_bytes().decode("utf-8-sig", errors="replace") if "system" in blobs else None
    messages = msgspec.json.decode(blobs["messages"].read_bytes(), type=list[_Message]) if "messages" in blobs else []
    parameters = msgspec.json.decode(blobs["params"].read_bytes(), type=dict[str, Any]) if "params" in blobs else {}

    stop = msgspec.convert(parameters, _Stops).stop
    stops = [stop] if isinstance(stop, str) else stop or []
    sampling, left_out = _sampling({name: value for name, value in parameters.items() if name != "stop"})
    preset = Preset(
        system=system or None,
        messages=tuple((message.role, message.content) for message in messages),
        stop=tuple(filter(None, stops)) or None,
        sampling=sampling,
    )
    return Modelfile(preset, left_out)


def _sampling(parameters: dict[str, Any]) -> tuple[dict[str, float], tuple[str, ...]]:
    """Return the sampling defaults among the parameters, and the names of the rest."""
    sampling: dict[str, float] = {}
    left_out = []
    for name, value in parameters.items():
        field = SAMPLING_FIELDS.get(name)
        if (field and isinstance(value, int | float) and field.minimum <= value <= field.maximum) or (
            name == "seed" and isinstance(value, int) and abs(value) < 2**63
        ):
            sampling[name] = value
        elif name == "num_predict" and isinstance(value, int) and value < 2**31:
            sampling |= {"max_tokens": value} if value > 0 else {}  # -1 and -2 set no limit
        else:
            left_out.append(name)
    return sampling, tuple(left_out)
