"""The models that tests load.

smollm2-135m, smollm2-360m    real, and they talk
tiny-dense, tiny-sliding, tiny-recurrent  random weights, token ids below 256; they really compute
guessable-hybrid, tiny-guessable  compute too, and have a head that mostly guesses right
mtp-*                         a head for the model of that name
*counting*                    say the token after the last, and compute
dflash-*, dflash2-*, dspark-*, eagle3-*  a draft for the model of that name
noisy-*                       a hollow model filled with random weights, to time a real GPU
the rest                      hollow: sparse files (do not copy them) for a hollow GPU
"""

import shutil
from pathlib import Path

from fitserve.models.cache import IMPORT_FORMAT
from tests.rig import drafts
from tests.rig.engine import engine_source
from tests.rig.files import built
from tests.rig.shapes import GUESSABLE, HOLLOW, TINY

REAL = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


def model(name: str) -> Path:
    """`<name>.gguf`, alone in a folder."""
    if name in REAL:
        return built(f"{name}.gguf", lambda path: _import(path, REAL[name]), IMPORT_FORMAT)
    if name.startswith("noisy-"):
        from tests.rig.noise import write_noisy  # gguf is slow to import

        hollow = model(name.removeprefix("noisy-"))
        return built(f"{name}.gguf", lambda path: write_noisy(path, hollow), str(hollow))
    if name not in (written := [*HOLLOW, *TINY, *GUESSABLE, *drafts.COUNTING, *drafts.DRAFTS]):
        raise ValueError(f"no model {name!r}; there are {', '.join([*REAL, *written])}")
    sources = [Path(__file__).with_name(source) for source in ("shapes.py", "writer.py")]
    if name in drafts.COUNTING or name in drafts.DRAFTS:
        sources.append(Path(drafts.__file__))
    return built(f"{name}.gguf", lambda path: _write(path, name), *sources)


def _import(path: Path, repository: str) -> None:
    from fitserve.models.resolve import resolve

    shutil.copyfile(resolve(repository).path, path)


def _write(path: Path, name: str) -> None:
    from tests.rig.writer import write_guessable, write_hollow, write_tiny  # gguf is slow to import

    if name in TINY:
        write_tiny(path, *TINY[name])
    elif name in drafts.COUNTING:
        drafts.write_counting(path, engine_source(), name)
    elif name in drafts.DRAFTS:
        drafts.write_draft(path, engine_source(), *drafts.DRAFTS[name])
    elif name in GUESSABLE:
        write_guessable(path, engine_source(), *GUESSABLE[name])
    else:
        write_hollow(path, engine_source(), *HOLLOW[name])
