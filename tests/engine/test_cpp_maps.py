"""The engine's C++ containers are read rightly with each ABI, or not at all."""

import ctypes
import sys
from pathlib import Path

import pytest

from fitserve.engine.binding import cpp_maps
from fitserve.engine.binding.library import declare, multimodal
from tests import rig
from tests.rig.files import built, run

SOURCE = Path(__file__).with_name("containers.cpp")
NEW_ABI, OLD_ABI = "-D_GLIBCXX_USE_CXX11_ABI=1", "-D_GLIBCXX_USE_CXX11_ABI=0"
DEBUG_CONTAINERS = "-D_GLIBCXX_DEBUG"  # which have more fields, in front

with_each_abi = pytest.mark.parametrize("engine", [NEW_ABI, OLD_ABI], indirect=True)


@pytest.fixture
def engine(request, monkeypatch):
    """A small library that is compiled from the engine's headers with the given flag, in the engine's place."""

    def build(target):
        folders = (f"-I{rig.engine_source() / folder}" for folder in ("include", "src", "ggml/include", "tools/mtmd"))
        run("c++", "-std=c++17", "-shared", "-fPIC", request.param, *folders, SOURCE, "-o", target)

    library = ctypes.CDLL(str(built("containers.so", build, SOURCE, request.param)))
    monkeypatch.setattr(cpp_maps, "native", library)
    monkeypatch.setattr(cpp_maps, "LAYOUT", cpp_maps.layout_of(library))
    return library


def projector_usage(engine, path):
    return cpp_maps.projector_usage(engine, path, multimodal()[0].mtmd_context_params_default())


@with_each_abi
@pytest.mark.parametrize("count", [1, 2, 3, 5, 20, 61])  # 20 pairs of any layout divide evenly into those of any other
def test_every_tensor_is_read_in_order(engine, count):
    tensor_at = declare(engine, "tensor_at", ctypes.c_void_p, ctypes.c_size_t)
    assert cpp_maps.model_tensors(count) == [tensor_at(index) for index in range(count)]


@with_each_abi
@pytest.mark.parametrize("count", [1, 2, 9])
def test_every_buffer_is_read(engine, count):
    expected = [[key, 10 * key, 20 * key, 30 * key] for key in range(1, count + 1)]
    assert sorted(cpp_maps.context_breakdown(count)) == expected


@with_each_abi
def test_a_projectors_sizes_and_the_fields_after_them_are_read(engine):
    sizes, min_ubatch, _ = projector_usage(engine, b"projector.gguf")
    assert (sorted(sizes), min_ubatch) == ([[1, 100], [2, 200]], 256)
    assert projector_usage(engine, b"") == ([], 1, 0)


@with_each_abi
def test_no_string_layout_but_the_right_one_passes(engine, monkeypatch):
    passed = set()
    for layout in cpp_maps.STRING_LAYOUTS:
        monkeypatch.setattr(cpp_maps, "STRING_LAYOUTS", [layout])
        try:
            passed.add(len(cpp_maps.model_tensors(20)))
        except cpp_maps.MisreadError:
            passed.add("refused")
    assert passed == {20, "refused"}


@with_each_abi
def test_a_map_of_the_other_cpp_library_is_refused(engine, monkeypatch):
    (other,) = set(cpp_maps.LAYOUTS.values()) - {cpp_maps.LAYOUT}
    monkeypatch.setattr(cpp_maps, "LAYOUT", other)
    with pytest.raises(cpp_maps.MisreadError):
        cpp_maps.context_breakdown(9)


@pytest.mark.skipif(sys.platform != "linux", reason="the flag is libstdc++'s")
@pytest.mark.parametrize("engine", [DEBUG_CONTAINERS], indirect=True)
def test_containers_of_an_unknown_layout_are_refused(engine):
    with pytest.raises(cpp_maps.MisreadError):
        cpp_maps.model_tensors(20)
    with pytest.raises(cpp_maps.MisreadError):
        cpp_maps.context_breakdown(9)
    with pytest.raises(cpp_maps.MisreadError):
        projector_usage(engine, b"projector.gguf")
