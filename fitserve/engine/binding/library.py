"""The only importer of the binding: its libraries, the functions that it leaves out, and what else is private to it."""

import ctypes
import hashlib
import os
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llama_cpp

from fitserve.fit.causes import Failure
from fitserve.protocol.errors import BadInputError

llama: Any = llama_cpp.llama_cpp
# Symbols are looked up through libllama, because `llama_cpp._ggml` loads a second ggml with devices of its own.
native: Any = llama._lib

CPU, GPU, INTEGRATED_GPU, ACCELERATOR = range(4)


class EngineError(Exception):
    """A call into the engine failed, for the cause that its log shows."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.words)
        self.failure = failure


class DeviceProperties(ctypes.Structure):
    """A `ggml_backend_dev_props`."""

    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("pci_id", c_char_p),
        ("other_capabilities", c_bool * 4),
        ("mmap_support", c_bool),
        ("later_capabilities", c_bool * 27),  # room for more than there are today
    )


class InitParams(ctypes.Structure):
    """A `ggml_init_params`."""

    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Tensor(ctypes.Structure):
    """The start of a `ggml_tensor`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("shape", ctypes.c_int64 * 4),
        ("strides_and_operation", c_size_t * 13),
        ("sources", c_void_p * 3),
        ("other_sources_view_and_data", c_void_p * 10),
        ("name", ctypes.c_char * 64),
    )


def declare(library: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Look up a C function, and give it its signature."""
    function = library[name]
    function.restype = result
    function.argtypes = arguments
    return function


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "backend_load": (c_void_p, c_char_p),
    "backend_load_all_from_path": (None, c_char_p),
    "backend_reg_count": (c_size_t,),
    "backend_reg_get": (c_void_p, c_size_t),
    "backend_reg_by_name": (c_void_p, c_char_p),
    "backend_reg_name": (c_char_p, c_void_p),
    "backend_reg_dev_count": (c_size_t, c_void_p),
    "backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_dev_count": (c_size_t,),
    "backend_dev_get": (c_void_p, c_size_t),
    "backend_dev_by_type": (c_void_p, c_int),
    "backend_dev_by_name": (c_void_p, c_char_p),
    "backend_dev_description": (c_char_p, c_void_p),
    "backend_dev_name": (c_char_p, c_void_p),
    "backend_dev_type": (c_int, c_void_p),
    "backend_dev_get_props": (None, c_void_p, POINTER(DeviceProperties)),
    "backend_dev_backend_reg": (c_void_p, c_void_p),
    "backend_dev_buffer_type": (c_void_p, c_void_p),
    "backend_dev_init": (c_void_p, c_void_p, c_char_p),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_buft_is_host": (c_bool, c_void_p),
    "backend_buft_get_device": (c_void_p, c_void_p),
    "backend_buft_get_max_size": (c_size_t, c_void_p),
    "backend_buft_alloc_buffer": (c_void_p, c_void_p, c_size_t),
    "backend_buffer_free": (None, c_void_p),
    "backend_buffer_clear": (None, c_void_p, ctypes.c_uint8),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "backend_free": (None, c_void_p),
    "init": (c_void_p, InitParams),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, ctypes.c_int64, ctypes.c_int64),
    "new_tensor_3d": (c_void_p, c_void_p, c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64),
    "row_size": (c_size_t, c_int, ctypes.c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "add": (c_void_p, c_void_p, c_void_p, c_void_p),
    "rms_norm": (c_void_p, c_void_p, c_void_p, c_float),
    "permute": (c_void_p, c_void_p, c_void_p, c_int, c_int, c_int, c_int),
    "flash_attn_ext": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_float, c_float, c_float),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "op_desc": (c_char_p, c_void_p),
    "nbytes": (c_size_t, c_void_p),
    "nelements": (ctypes.c_int64, c_void_p),
    "nrows": (ctypes.c_int64, c_void_p),
    "threadpool_params_init": (None, c_void_p, c_int),
    "commit": (c_char_p,),
}
ggml = SimpleNamespace(**{name: declare(native, f"ggml_{name}", *types) for name, types in _SIGNATURES.items()})

# With plain addresses where the binding would build an array object for each call.
logits_at = declare(native, "llama_get_logits_ith", c_void_p, c_void_p, c_int32)
hidden_at = declare(native, "llama_get_embeddings_nextn_ith", c_void_p, c_void_p, c_int32)
layer_input = declare(native, "llama_get_embeddings_layer_inp", c_void_p, c_void_p, c_int32)
attach_threads = declare(native, "llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)
tokenize = declare(native, "llama_tokenize", c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool)
# Called for every token of a vocabulary, and twice as fast without a signature. Pass the handle as a `c_void_p`.
token_attributes = native["llama_vocab_get_attr"]

FOLDER = Path(native._name).parent
IS_INSTALLED_BUILD = FOLDER.resolve() == Path(llama_cpp.__file__).resolve().with_name("lib")


@cache
def multimodal() -> tuple[Any, Any]:
    """Load the binding's mtmd module and its library, which only pictures need."""
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError, AttributeError) as error:
        raise BadInputError(f"this engine cannot read pictures ({error}); use --projector none") from None
    return mtmd_cpp, mtmd_cpp._libmtmd


def set_pointer(struct: ctypes.Structure, field: str, address: int) -> None:
    """Store an address in a struct's field, whatever type the binding gives that field."""
    offset = getattr(type(struct), field).offset
    c_void_p.from_buffer(struct, offset).value = address


def load_separate_backends() -> None:
    """Load the backends of a build with GGML_BACKEND_DL, which would look for them beside Python."""
    if not ggml.backend_reg_count():
        ggml.backend_load_all_from_path(os.fsencode(FOLDER))


def backend_names() -> tuple[str, ...]:
    registries = map(ggml.backend_reg_get, range(ggml.backend_reg_count()))
    return tuple(ggml.backend_reg_name(registry).decode() for registry in registries)


def backend_function(registry: int, name: str, result: Any, *arguments: Any) -> Any:
    """Look up a function that only some backends have. Returns None if this one lacks it."""
    address = ggml.backend_reg_get_proc_address(registry, name.encode())
    return ctypes.CFUNCTYPE(result, *arguments)(address) if address else None


@cache
def thread_pool(threads: int) -> int:
    """Make a lasting pool of CPU threads. Without one, the engine sets up its threads anew for every decode."""
    params = ctypes.create_string_buffer(4096)  # far larger than `ggml_threadpool_params`
    ggml.threadpool_params_init(params, threads)
    registry = ggml.backend_dev_backend_reg(ggml.backend_dev_by_type(CPU))
    return int(backend_function(registry, "ggml_threadpool_new", c_void_p, c_void_p)(params))


def engine_source() -> str:
    """Identify the engine's source, alike for any two builds of it, whatever their backends."""
    commit = ggml.commit().decode().removesuffix("-dirty")  # a source package's tree always is
    if commit == "unknown":  # it was built without git
        return str(llama_cpp.__version__)
    return f"{llama_cpp.__version__}-{commit}"


def engine_build() -> str:
    """Identify this build. The name differs whenever the libraries or their compile-time features do."""
    if IS_INSTALLED_BUILD:  # by sizes, so that a reinstall does not make it a new one
        libraries = sorted((path.name, path.stat().st_size) for path in FOLDER.iterdir())
    else:
        ours = (path for path in FOLDER.iterdir() if path.name.startswith(("libggml", "libllama", "libmtmd")))
        libraries = sorted((str(path), path.stat().st_mtime_ns) for path in ours if path.exists())
    digest = hashlib.sha256(repr((libraries, backend_names(), llama.llama_print_system_info())).encode())
    return f"{engine_source()}+{digest.hexdigest()[:8]}"
