"""Read a GGUF file's header, quickly and without trusting it, and tell from it what the file is.

The `gguf` package is not used for this: its reader takes 30 s on a large vocabulary, and brings numpy into the process.
"""

import hashlib
import math
import mmap
import re
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from fitserve.models.errors import ModelError
from fitserve.models.names import is_utf8

Value = int | float | str
Role = Literal["model", "projector", "head", "block draft", "adapter", "imatrix"]

BLOCK_DRAFTS = ("dflash", "eagle3")  # DSpark's files have the first architecture too
LATER_BLOCK = re.compile(r"(?<=blk\.)[1-9]\d*")

# Far above any real model, and low enough that a corrupt count cannot keep us busy.
MAX_HEADER_BYTES = 2**28
MAX_ENTRIES = 2**18
MAX_STRINGS = 2**22
MAX_KEPT_TEXT = 1024
FIRST_BYTES = 2**15  # they hold the keys that come before the vocabulary
MAX_KEPT_TEMPLATE = 2**17
TEMPLATE_KEY = "tokenizer.chat_template"

STRING, ARRAY = 8, 9
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

# By ggml type: how many values a block holds, and its size in bytes.
BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 9: (32, 36),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292), 16: (256, 66),
    17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110), 22: (256, 82), 23: (256, 136),
    24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54),
    35: (256, 66), 39: (32, 17), 40: (64, 36), 41: (128, 18), 42: (64, 18), 43: (1, 1),
}  # fmt: skip

OTHER_FORMATS: dict[bytes | tuple[bytes, ...], str] = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the real file",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page; download the file itself, not the page that shows it",
    (b"lmgg", b"fmgg", b"tjgg"): "in the old GGML format; get a GGUF version of the model",
    b"PK\x03\x04": "a zip archive or a PyTorch checkpoint; get a GGUF version of the model",
}


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Value]  # without arrays and long texts
    tensors: frozenset[str]  # their names, with N for the number of any block but the first
    digest: bytes
    size: int  # of the whole file
    parameters: int = 0
    chat_template: str = ""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def has_tensor(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)

    @property
    def role(self) -> Role:
        """What the file is for, whatever it is called."""
        if self.architecture == "clip":
            return "projector"
        if self.metadata.get("general.type") == "adapter":
            return "adapter"
        if self.metadata.get("general.type") == "imatrix":
            return "imatrix"
        if self.architecture in BLOCK_DRAFTS:
            return "block draft"
        is_one_file = self.metadata.get("split.count") in (None, 0, 1)
        has_only_a_head = is_one_file and self.has_tensor("blk.N.nextn.") and not self.has_tensor("blk.0.")
        return "head" if has_only_a_head or self.architecture.endswith("-assistant") else "model"


def read_header(path: Path) -> Header:
    """Read the header, and make sure that the file is as long as it says."""
    if not is_utf8(path):
        raise ModelError(f"the path {str(path)!r} is not valid UTF-8; rename the file or its folder")
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path} is not a regular file; name a .gguf file")
        if not status.st_size:
            raise ModelError(f"{path} is empty, not a GGUF file; download it again")
        return _read(path, status.st_size, (status.st_ino, status.st_ctime_ns))
    except (FileNotFoundError, NotADirectoryError):
        raise ModelError(f"{path} does not exist; check the path") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None


@lru_cache(maxsize=256)
def _read(path: Path, size: int, _version: object) -> Header:
    """`_version` is only a part of the cache's key, so that a changed file is read again."""
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data,
    ):
        reader = _Reader(data)
        with _checking(path, data[:32]):
            metadata, tensors, needed = reader.header()
        _check_size(path, size, needed)
        with memoryview(data) as view:
            digest = hashlib.sha256(view[: reader.offset]).digest()
        template = str(metadata.pop(TEMPLATE_KEY, ""))
        return Header(metadata, tensors, digest, size, reader.parameters, template)


def read_first_keys(path: Path) -> Header:
    """Read only the start of a long header, which is a hundred times quicker. That leaves no tensors and no digest."""
    with suppress(OSError, ValueError, OverflowError):  # `read_header` says what is wrong
        size = path.stat().st_size
        if size > FIRST_BYTES and is_utf8(path):
            with path.open("rb") as file:
                reader = _Reader(start := bytearray(file.read(FIRST_BYTES)))
            _check_magic(path, bytes(start[:32]))
            try:
                reader.header()
            except struct.error:
                return Header(reader.metadata, frozenset(), b"", size)
    return read_header(path)


def header_length(name: str, start: bytearray, reach: Callable[[int], None], size: int) -> int:
    """The length of a remote file's header. `reach(n)` extends `start` to at least n bytes, if the file has them."""
    reader = _Reader(start, reach)
    with _checking(name, bytes(start[:32])):
        _, _, needed = reader.header()
    _check_size(name, size, needed)
    return reader.offset


@contextmanager
def _checking(path: Path | str, start: bytes) -> Iterator[None]:
    """Check the file's first bytes, and turn the reader's exceptions into errors that name the file."""
    _check_magic(path, start)
    try:
        yield
    except (struct.error, OverflowError):
        raise ModelError(f"{path} is truncated or damaged: its header breaks off; download it again") from None
    except ValueError as error:
        raise ModelError(f"{path} has a damaged GGUF header ({error}); download it again") from None


def _check_size(path: Path | str, size: int, needed: int) -> None:
    if size < needed:
        raise ModelError(f"{path} is truncated: it has {size:,} of {needed:,} bytes; download it again")


def _check_magic(path: Path | str, start: bytes) -> None:
    if not start.startswith(b"GGUF"):
        for signature, what in OTHER_FORMATS.items():
            if start.startswith(signature):
                raise ModelError(f"{path} is not a GGUF file: it is {what}")
        raise ModelError(f"{path} is not a GGUF file; name a .gguf file, or a hub repository as org/repo")
    version = int.from_bytes(start[4:8], "little")
    if len(start) >= 8 and version not in (2, 3):
        what = "is big-endian" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
        raise ModelError(f"{path} {what}, which the engine cannot read; get a current build of the model")


class _Reader:
    """Raises `struct.error` where the data ends too soon, and `ValueError` where it makes no sense."""

    def __init__(self, data: mmap.mmap | bytearray, reach: Callable[[int], None] = lambda _: None) -> None:
        self.data = data
        self.reach = reach
        self.offset = 8  # after the magic and the version
        self.metadata: dict[str, Value] = {}
        self.parameters = 0  # of the tensors so far

    def header(self) -> tuple[dict[str, Value], frozenset[str], int]:
        """The metadata, the tensors' names, and the offset at which the last tensor ends."""
        tensor_count = self.count("Q", MAX_ENTRIES, "tensors")
        key_count = self.count("Q", MAX_ENTRIES, "keys")
        metadata = self.metadata
        for _ in range(key_count):
            key = self.text()
            value = self.value(MAX_KEPT_TEMPLATE if key == TEMPLATE_KEY else MAX_KEPT_TEXT)
            if not key:
                raise ValueError("a key has no name")
            if value is not None:
                metadata[key] = value
        ends = [self.tensor() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"an alignment of {alignment!r}")
        data_start = self.offset + -self.offset % alignment
        needed = max((data_start + end for _, end in ends), default=self.offset)
        return metadata, frozenset(LATER_BLOCK.sub("N", name) for name, _ in ends), needed

    def tensor(self) -> tuple[str, int]:
        """The tensor's name, and the offset at which it ends in the data."""
        name = self.text() or ""
        dimensions = self.count("I", 4, "dimensions")
        values = math.prod(self.integer("Q") for _ in range(dimensions))
        self.parameters += values
        # A type newer than our table is for the engine to judge.
        block, block_bytes = BLOCKS.get(self.integer("I"), (1, 0))
        start = self.integer("Q")
        return name, start + values // block * block_bytes

    def value(self, longest: int) -> Value | None:
        """A key's value, or None for an array or a long text, which is skipped."""
        kind = self.integer("I")
        if kind == STRING:
            return self.text(longest)
        if kind != ARRAY:
            return self.number(_scalar(kind))
        item = self.integer("I")
        if item == STRING:
            self.skip_strings(self.count("Q", MAX_STRINGS, "strings"))
        else:
            self.skip(self.integer("Q") * struct.calcsize("<" + _scalar(item)))
        return None

    def text(self, longest: int = MAX_KEPT_TEXT) -> str | None:
        length = self.integer("Q")
        self.skip(length)
        if length > longest:
            return None
        return self.data[self.offset - length : self.offset].decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        # The vocabulary passes through this loop, so it keeps to local names.
        length_at, data, offset = struct.Struct("<Q").unpack_from, self.data, self.offset
        for _ in range(count):
            try:
                offset += length_at(data, offset)[0] + 8
            except struct.error:
                self.reach(offset + 8)
                offset += length_at(data, offset)[0] + 8
        self.skip(offset - self.offset)

    def skip(self, length: int) -> None:
        self.offset += length
        self.reach(self.offset)
        if self.offset > len(self.data):
            raise struct.error("past the end")

    def count(self, code: str, limit: int, what: str) -> int:
        if (count := self.integer(code)) > limit:
            raise ValueError(f"it claims {count:,} {what}")
        return count

    def integer(self, code: str) -> int:
        return int(self.number(code))

    def number(self, code: str) -> int | float:
        start = self.offset
        self.skip(struct.calcsize("<" + code))
        value: int | float = struct.unpack_from("<" + code, self.data, start)[0]
        return value


def _scalar(kind: int) -> str:
    if kind not in SCALARS:
        raise ValueError(f"a value of type {kind}")
    return SCALARS[kind]


# Only Ollama reads some of its files rightly, since it patches them as it loads them. The engine refuses most of them.
# Some it loads, and then computes with the wrong RoPE or the wrong tokenizer.
OLLAMA_ARCHITECTURES = {
    "gptoss",
    "mllama",
    "qwen25vl",
    "glmocr",
    "glm4moelite",
    "deepseekocr",
    "olmo3",
    "nemotron_h_omni",
}
ENCODER_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
# What only Ollama's converter writes, by architecture. A key that starts with a dot follows the architecture's name.
OLLAMA_KEYS = {
    "gemma3": (
        ".mm.tokens_per_image",
        ".rope.global.freq_base",
        ".rope.local.freq_base",
        "tokenizer.ggml.add_padding_token",
        "tokenizer.ggml.add_unknown_token",
    ),
    "mistral3": (".rope.scaling.beta_fast", ".rope.scaling.mscale_all_dim", ".rope.scaling_beta"),
}
OLLAMA_TENSORS = {
    "gemma3": ("dense.0.weight",),
    "lfm2": ("output_norm.weight",),
    "nemotron_h_moe": ("blk.0.ffn_latent_in.weight", "blk.N.ffn_latent_in.weight"),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), ("blk.0.ssm_dt", "blk.N.ssm_dt")),
}


def needs_ollama(header: Header, *, in_its_store: bool) -> str | None:
    """Why only Ollama can load this file, or None. People copy such files out of its store too."""
    architecture = header.architecture
    if architecture in OLLAMA_ARCHITECTURES:
        return f"its architecture '{architecture}' is Ollama's own, not llama.cpp's"
    has_encoder = any(map(header.has_tensor, ENCODER_TENSORS))
    if not header.tensors:  # only its first keys were read
        has_encoder = f"{architecture}.vision.block_count" in header.metadata
    if in_its_store and has_encoder:
        return "Ollama packs its image encoder into the model's file, which llama.cpp refuses"

    keys = [architecture + key if key.startswith(".") else key for key in OLLAMA_KEYS.get(architecture, ())]
    signs = [key for key in keys if key in header.metadata]
    if in_its_store:
        signs += [name for name in OLLAMA_TENSORS.get(architecture, ()) if name in header.tensors]
    if architecture == "gemma4" and header.metadata.get("tokenizer.ggml.model") == "llama":
        signs.append("the wrong kind of tokenizer")
    if signs:
        return f"it is in a form that Ollama patches as it loads it, and llama.cpp would misread ({signs[0]})"
    return None
