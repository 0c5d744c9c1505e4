"""Everything private that fitserve takes from the engine and its binding. After an upgrade, each failure names one."""

import ctypes
import re
from pathlib import Path

import pytest

import fitserve
from fitserve.engine.binding import assumed_gpu, context, cpp_maps, library, loader, weights
from tests import rig
from tests.rig.files import run

SOURCES = {path: path.read_text() for path in Path(fitserve.__file__).with_name("engine").rglob("*.py")}
WORD = ctypes.sizeof(ctypes.c_void_p)


def words(struct, **fields):
    return {f"offsetof({struct}, {name.replace('__', '.')})": index * WORD for name, index in fields.items()}


def offsets(struct, ours, **fields):
    return {f"offsetof({struct}, {theirs})": getattr(ours, name).offset for name, theirs in fields.items()}


A = assumed_gpu
IN_THE_HEADERS = {
    **offsets("ggml_tensor", library.Tensor, type="type", buffer="buffer", shape="ne", sources="src", name="name"),
    **offsets("ggml_init_params", library.InitParams, buffer="mem_buffer", no_alloc="no_alloc"),
    **offsets("ggml_backend_dev_props", library.DeviceProperties, free="memory_free", total="memory_total"),
    **offsets("ggml_backend_dev_props", library.DeviceProperties, pci_id="device_id", mmap_support="caps.mmap_support"),
    **words("ggml_backend_device", iface__get_name=A.NAME, iface__get_memory=A.MEMORY, iface__get_type=A.TYPE),
    **words("ggml_backend_device", iface__get_props=A.PROPERTIES, iface__init_backend=A.INIT, reg=A.REGISTRY),
    **words("ggml_backend_device", iface__get_buffer_type=A.BUFFER_TYPE, iface__offload_op=A.OFFLOAD_OP),
    **words("ggml_backend_device", iface__supports_buft=A.SUPPORTS_BUFFER_TYPE),
    **words("ggml_backend_buffer_type", iface__get_alloc_size=A.ALLOC_SIZE, iface__is_host=A.IS_HOST, device=A.OWNER),
    "GGML_MAX_NAME": library.Tensor.name.size,
    "sizeof(ggml_backend_device)": A.DEVICE_WORDS * WORD,
    "sizeof(ggml_backend_buffer_type)": A.BUFFER_TYPE_WORDS * WORD,
    "sizeof(llama_model_params)": ctypes.sizeof(library.llama.llama_model_params),
    "sizeof(llama_context_params)": ctypes.sizeof(library.llama.llama_context_params),
    "GGML_BACKEND_DEVICE_TYPE_GPU": library.GPU,
    "GGML_BACKEND_DEVICE_TYPE_IGPU": library.INTEGRATED_GPU,
    "LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY": context.PARTIAL_STATE,
    **{f"GGML_TYPE_{name.upper()}": number for name, number in context.KV_TYPES.items()},
    **{f"LLAMA_ROPE_SCALING_TYPE_{name.upper()}": number for name, number in context.ROPE_SCALING.items()},
    **{f"LLAMA_LOAD_MODE_{name}": weights.LOAD_MODES[name.lower().replace("_", "-")] for name in ("MMAP", "DIRECT_IO")},
}


def test_the_version_that_other_builds_must_have_is_the_installed_one():
    installed = loader.version_of(library.native)
    assert installed.matches(loader.PINNED), f"set PINNED in loader.py to {installed}"


@pytest.mark.parametrize("name", ["llama", "mtmd"])
def test_the_binding_has_all_that_is_called(name):
    module = library.llama if name == "llama" else library.multimodal()[0]
    used = {(path.name, call) for path, text in SOURCES.items() for call in re.findall(rf"\b{name}\.(\w+_\w+)", text)}
    assert used and [f"{file}: {call}" for file, call in used if not hasattr(module, call)] == []


def test_the_cpp_functions_that_size_a_dry_run_are_there():
    assert hasattr(library.native, cpp_maps.BREAKDOWN), "cpp_maps.BREAKDOWN"
    assert any(hasattr(library.native, name) for name in cpp_maps.TENSOR_LISTS), "cpp_maps.TENSOR_LISTS"
    assert hasattr(library.multimodal()[1], cpp_maps.PROJECTOR_USAGE), "cpp_maps.PROJECTOR_USAGE"
    assert cpp_maps.LAYOUT, "cpp_maps.LAYOUTS has no entry for this C++ library"


def test_offsets_and_numbers_are_those_of_the_headers(tmp_path):
    prints = "".join(f'printf("%ld\\n", (long) ({expression}));\n' for expression in IN_THE_HEADERS)
    program = f'#include <cstdio>\n#include "llama.h"\n#include "ggml-backend-impl.h"\nint main() {{\n{prints}}}'
    (tmp_path / "probe.cpp").write_text(program)
    folders = (f"-I{rig.engine_source() / folder}" for folder in ("include", "ggml/include", "ggml/src"))
    run("c++", *folders, "probe.cpp", "-o", "probe", cwd=tmp_path)
    assert dict(zip(IN_THE_HEADERS, map(int, run(tmp_path / "probe").split()), strict=True)) == IN_THE_HEADERS


def test_only_the_binding_package_calls_the_engine():
    callers = {path.parent.name for path, text in SOURCES.items() if re.search(r"\b(llama|ggml|mtmd)\.\w+_\w+\(", text)}
    assert callers == {"binding"}
