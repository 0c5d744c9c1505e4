"""Read the C++ containers in which the engine reports memory and tensors. Nothing else here depends on a C++ layout.

Each container is checked against itself as it is read, because a wrong layout would give plausible numbers.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any, NamedTuple

from fitserve.engine.binding.library import Tensor, declare, native
from fitserve.protocol.errors import BadInputError

BREAKDOWN = "_Z26llama_get_memory_breakdownPK13llama_context"
PROJECTOR_USAGE = "_Z21mtmd_get_memory_usagePKc19mtmd_context_params"
TENSOR_LISTS = (
    "_Z29llama_internal_get_tensor_mapB5cxx11PK11llama_model",
    "_Z29llama_internal_get_tensor_mapPK11llama_model",  # both in libc++ and in libstdc++'s old ABI
)
OPERATOR_DELETE = "_ZdlPv"
WORD = ctypes.sizeof(c_size_t)
KEY_WORD = 4


class MisreadError(BadInputError):
    def __init__(self) -> None:
        super().__init__(
            "the engine's C++ containers have a layout that fitserve cannot read, so every plan would be wrong; "
            "compile the engine with the standard libstdc++ or libc++, as `make install ENGINE=source` does"
        )


class Layout(NamedTuple):
    """A `std::map`, in words: its size, its root, its count of entries, and a node's first child."""

    size: int
    root: int
    entries: int
    children: int


# Each library is known by a symbol that only it has.
LAYOUTS = {
    "_ZSt18_Rb_tree_incrementPSt18_Rb_tree_node_base": Layout(size=6, root=2, entries=5, children=2),  # libstdc++
    "_ZNSt3__14coutE": Layout(size=3, root=1, entries=2, children=0),  # libc++
}


class Returned(ctypes.Structure):
    """Room for any struct that holds one map."""

    _fields_ = (("words", c_size_t * 32),)


class Reader:
    """Reads this process's memory through a pipe, so that a wild pointer is an error and not a crash."""

    def __init__(self, pipe: tuple[int, int]) -> None:
        self._out, self._in = pipe

    def read(self, address: int, size: int) -> bytes:
        try:
            written = os.write(self._in, (ctypes.c_char * size).from_address(address))
        except (OSError, OverflowError):
            raise MisreadError from None
        data = os.read(self._out, written)
        if written < size:
            raise MisreadError
        return data

    def words(self, address: int, count: int) -> list[int]:
        return list((c_size_t * count).from_buffer_copy(self.read(address, count * WORD)))

    def holds(self, address: int, text: bytes) -> bool:
        """Whether that text, and its closing zero, is at the address."""
        with suppress(MisreadError):
            return self.read(address, len(text) + 1) == text + b"\0"
        return False


@contextmanager
def _reader() -> Iterator[Reader]:
    pipe = os.pipe()
    try:
        yield Reader(pipe)
    finally:
        for descriptor in pipe:
            os.close(descriptor)


class StringLayout(NamedTuple):
    """A `std::string`, in words: its size, the pointer to its text, and the text's length if it keeps that."""

    size: int
    pointer: int
    length: int | None
    short_text: int | None = None  # in bytes: where a short text lies, in place of those words

    def spells(self, reader: Reader, address: int, text: bytes) -> bool:
        """Whether the string at `address`, read with this layout, is `text`."""
        if self.short_text is not None and reader.holds(address + self.short_text, text):
            return True
        words = reader.words(address, self.size)
        if self.length is not None and words[self.length] != len(text):
            return False
        return reader.holds(words[self.pointer], text)


STRING_LAYOUTS = (
    StringLayout(size=4, pointer=0, length=1),  # libstdc++
    StringLayout(size=1, pointer=0, length=None),  # its old ABI, which the prebuilt CPU and Vulkan wheels have
    StringLayout(size=3, pointer=2, length=1, short_text=1),  # libc++
    StringLayout(size=3, pointer=0, length=1, short_text=0),  # libc++ on Apple's processors
)


def layout_of(library: Any) -> Layout | None:
    """Find the layout of a build's maps. None if its C++ library is unknown, or it lacks a function that is needed."""
    if not hasattr(library, BREAKDOWN) or not any(hasattr(library, symbol) for symbol in TENSOR_LISTS):
        return None
    for symbol, layout in LAYOUTS.items():
        if hasattr(library, symbol):
            return layout
    return None


LAYOUT = layout_of(native)


def context_breakdown(context: int) -> list[list[int]]:
    """List a context's buffer types: each one's handle, and its bytes of weights, cache and workspace."""
    if LAYOUT is None:
        return []
    returned = declare(native, BREAKDOWN, Returned, c_void_p)(context)
    entries = _take_entries(native, LAYOUT, returned, values=3)
    if not entries:  # every context has a buffer
        raise MisreadError
    return entries


class ProjectorUsage(NamedTuple):
    sizes: list[list[int]]  # each device's handle and bytes
    min_ubatch: int = 1  # more where an image must fit in one
    image_tokens: int = 0  # the most, where that depends on an image's size

    @property
    def total(self) -> int:
        return sum(size for _, size in self.sizes)


def projector_usage(library: Any, path: bytes, params: ctypes.Structure) -> ProjectorUsage:
    """Dry-run a projector. Its sizes are empty if that fails, or if this build cannot."""
    if LAYOUT is None or not hasattr(library, PROJECTOR_USAGE):
        return ProjectorUsage([])
    returned = declare(library, PROJECTOR_USAGE, Returned, c_char_p, type(params))(path, params)
    after_map = LAYOUT.size * WORD
    image_tokens = ctypes.c_int.from_buffer(returned, after_map).value
    in_one_ubatch = ctypes.c_bool.from_buffer(returned, after_map + ctypes.sizeof(ctypes.c_int)).value
    sizes = _take_entries(library, LAYOUT, returned, values=1)
    min_ubatch = max(1, image_tokens) if in_one_ubatch else 1
    return ProjectorUsage(sizes, min_ubatch, max(0, image_tokens))


def model_tensors(model: int) -> list[int]:
    """Read the addresses of a model's tensors, from its vector of pairs of a name and a tensor.

    No symbol tells the string's layout. The right one is that in which each name is its tensor's own.
    """
    if LAYOUT is None:
        return []
    symbol = next(symbol for symbol in TENSOR_LISTS if hasattr(native, symbol))
    with _reader() as reader:
        vector = declare(native, symbol, c_void_p, c_void_p)(model)
        start, end = reader.words(vector, 2)
        for string in STRING_LAYOUTS:
            with suppress(MisreadError):
                return _tensors(reader, start, end, string)
    raise MisreadError


def _tensors(reader: Reader, start: int, end: int, string: StringLayout) -> list[int]:
    pair_bytes = (string.size + 1) * WORD
    if end <= start or (end - start) % pair_bytes:
        raise MisreadError
    tensors = []
    for pair in range(start, end, pair_bytes):
        tensor = reader.words(pair, string.size + 1)[-1]
        name = reader.read(tensor + Tensor.name.offset, Tensor.name.size).partition(b"\0")[0]
        if not string.spells(reader, pair, name):
            raise MisreadError
        tensors.append(tensor)
    return tensors


def _take_entries(library: Any, layout: Layout, returned: Returned, values: int) -> list[list[int]]:
    """Read each entry's key and values, and free the nodes as the destructor would, once they add up to the map."""
    entries: dict[int, list[int]] = {}
    nodes = [returned.words[layout.root]]
    with _reader() as reader:
        while nodes:
            node = nodes.pop()
            if node in entries:
                raise MisreadError
            if node:
                words = reader.words(node, KEY_WORD + 1 + values)
                entries[node] = words[KEY_WORD:]
                nodes += words[layout.children : layout.children + 2]
    if len(entries) != returned.words[layout.entries]:
        raise MisreadError
    delete = declare(library, OPERATOR_DELETE, None, c_void_p)
    for node in entries:
        delete(node)
    return list(entries.values())
