"""Read the C++ containers in which the engine reports memory and tensors. Nothing else here depends on a C++ layout."""

import ctypes
from collections.abc import Iterator
from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any, NamedTuple

from fitserve.engine.library import declare, native

BREAKDOWN = "_Z26llama_get_memory_breakdownPK13llama_context"
PROJECTOR_USAGE = "_Z21mtmd_get_memory_usagePKc19mtmd_context_params"
# For each library's name of the function, the words in one pair of a string and a pointer.
TENSOR_LISTS = {
    "_Z29llama_internal_get_tensor_mapB5cxx11PK11llama_model": 5,
    "_Z29llama_internal_get_tensor_mapPK11llama_model": 4,
}
OPERATOR_DELETE = "_ZdlPv"
KEY_WORD = 4


class Layout(NamedTuple):
    """In words: the map's size and root, and a node's first child."""

    size: int
    root: int
    children: int


# Each library is known by a symbol that only it has.
LAYOUTS = {
    "_ZSt18_Rb_tree_incrementPSt18_Rb_tree_node_base": Layout(size=6, root=2, children=2),  # libstdc++
    "_ZNSt3__14coutE": Layout(size=3, root=1, children=0),  # libc++
}


class Returned(ctypes.Structure):
    _fields_ = (("words", c_size_t * 8),)


def layout_of(library: Any) -> Layout | None:
    return next((layout for symbol, layout in LAYOUTS.items() if hasattr(library, symbol)), None)


LAYOUT = layout_of(native) if hasattr(native, BREAKDOWN) else None


def drain(library: Any, layout: Layout, returned: Returned, values: int) -> Iterator[list[int]]:
    """Each entry's key and values. Frees the nodes, as the destructor would have."""
    delete = declare(library, OPERATOR_DELETE, None, c_void_p)
    nodes = [returned.words[layout.root]]
    while nodes:
        if node := nodes.pop():
            words = list((c_size_t * (KEY_WORD + 1 + values)).from_address(node))
            nodes += words[layout.children : layout.children + 2]
            delete(node)
            yield words[KEY_WORD:]


def context_breakdown(context: int) -> list[list[int]]:
    """For each buffer type: its handle, and the bytes of weights, cache and workspace."""
    if LAYOUT is None:
        return []
    return list(drain(native, LAYOUT, declare(native, BREAKDOWN, Returned, c_void_p)(context), values=3))


def model_tensors(model: int) -> list[int]:
    for symbol, words in TENSOR_LISTS.items():
        if LAYOUT and hasattr(native, symbol):
            start, end = (c_size_t * 2).from_address(declare(native, symbol, c_void_p, c_void_p)(model))
            return list((c_size_t * ((end - start) // ctypes.sizeof(c_size_t))).from_address(start))[words - 1 :: words]
    return []


def projector_usage(library: Any, path: bytes, params: ctypes.Structure) -> tuple[list[list[int]], int]:
    """Each device's handle and bytes, and how many tokens of an image must fit in one ubatch."""
    if LAYOUT is None or not hasattr(library, PROJECTOR_USAGE):
        return [], 1
    returned = declare(library, PROJECTOR_USAGE, Returned, c_char_p, type(params))(path, params)
    after_map = LAYOUT.size * ctypes.sizeof(c_size_t)
    image_tokens = ctypes.c_int.from_buffer(returned, after_map).value
    in_one_ubatch = ctypes.c_bool.from_buffer(returned, after_map + ctypes.sizeof(ctypes.c_int)).value
    return list(drain(library, LAYOUT, returned, values=1)), max(1, image_tokens) if in_one_ubatch else 1
