"""The ways in which clients write the name of a served model."""

import re
from pathlib import PurePath

from fitserve.models import names

LONGEST_NAME = 1024


def folded(name: str) -> str:
    """The same for all spellings that differ only in letter case or in Ollama's `:latest`."""
    return name.strip().lower().removesuffix(":latest")


def readings(name: str) -> list[str]:
    """What a request's name may stand for: itself, or else what `pull` takes it for, as with hf.co/org/repo."""
    if len(name) > LONGEST_NAME:
        return []
    hub = names.hub_name(name)
    if not hub or hub.revision:
        return [folded(name)]
    return [folded(name), folded(f"{hub.repository}:{hub.wanted or 'latest'}")]


def shorter(name: str) -> set[str]:
    """The name without its owner, its tag, `-GGUF` or a quantization at its end, in every combination."""
    path, _, tag = folded(name).partition(":")
    parts = path.split("/")
    bases = {"/".join(parts[start:]) for start in range(len(parts))}
    if quant := names.quant(PurePath(parts[-1])):
        bases |= {re.sub(rf"[-_.]{re.escape(quant.lower())}$", "", base) for base in bases}
    bases |= {re.sub(r"[-_.]gguf$", "", base) for base in bases}
    tags = {tag, tag.removeprefix("ud-").removeprefix("i1-")} - {""}
    return bases | {f"{base}:{tag}" for base in bases for tag in tags}
