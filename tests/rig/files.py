"""Building things once, and writing files that another process is reading."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

ENGINE_VERSION = version("llama-cpp-python")
ROOT = Path(os.environ.get("FITSERVE_RIG") or user_cache_path("fitserve-tests")).absolute()


def built(name: str, build: Callable[[Path], object], *inputs: Path | str) -> Path:
    """The file or folder `name`, which `build` makes once for each engine version and content of `inputs`."""
    key = hashlib.sha256(ENGINE_VERSION.encode())
    for item in inputs:
        key.update(item.read_bytes() if isinstance(item, Path) else item.encode())
    target = ROOT / f"{name}-{key.hexdigest()[:12]}" / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / ".lock"), tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
            if not target.exists():
                build(Path(scratch, name))
                Path(scratch, name).rename(target)
    return target


def run(*command: object, cwd: Path | None = None) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise RuntimeError(f"`{' '.join(words)}` failed:\n{result.stdout[-4000:]}")
    return result.stdout


def replace(path: Path, value: object) -> None:
    """A reader sees the old text or the new, never an empty file."""
    partial = path.with_name(f".{path.name}.next")
    partial.write_text(f"{value}\n")
    partial.replace(path)
