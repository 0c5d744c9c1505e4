"""The engine's own Vulkan backend on Mesa's software device, which really computes, at about a token a second.

It needs cmake, micromamba and Debian's mesa-vulkan-drivers. The device has 2 GiB, and always reports all of it as free.
"""

import os
from pathlib import Path

from tests.rig.engine import engine_source
from tests.rig.files import built, run

DRIVERS = Path("/usr/share/vulkan/icd.d")
SDK = ("shaderc", "libvulkan-headers", "libvulkan-loader", "spirv-headers")
# The software device has none of the optional extensions, and their shaders take most of the compile.
PLAIN_COMPILER = """#!/bin/sh
case "$*" in *feature-tests*)
    grep -ho 'GL_[A-Z]*_[a-z0-9_]*' "{build_file}" | sed 's/^/extension not supported: /' >&2
    exit 1
esac
exec "{compiler}" "$@"
"""


def vulkan_environment(*, largest_buffer: int | None = None) -> dict[str, str]:
    driver = next(DRIVERS.glob("lvp*"), None)
    assert driver, "install Mesa's software device: apt-get install mesa-vulkan-drivers"
    variables = {"GGML_BACKEND_PATH": vulkan_backend(), "GGML_VK_VISIBLE_DEVICES": 0, "VK_ICD_FILENAMES": driver}
    variables |= {"GGML_VK_FORCE_MAX_BUFFER_SIZE": largest_buffer} if largest_buffer else {}
    return {name: str(value) for name, value in variables.items()}


def vulkan_backend() -> Path:
    """Its first build takes 3 to 9 minutes."""
    return built("libggml-vulkan.so", _compile, *SDK)


def _compile(target: Path) -> None:
    source, (sdk, build, compiler) = engine_source(), (target.parent / name for name in ("sdk", "build", "glslc"))
    run("micromamba", "create", "--quiet", "--yes", "--prefix", sdk, "--override-channels", "-c", "conda-forge", *SDK)
    build_file = source / "ggml/src/ggml-vulkan/CMakeLists.txt"
    compiler.write_text(PLAIN_COMPILER.format(build_file=build_file, compiler=sdk / "bin/glslc"))
    compiler.chmod(0o755)
    options = dict.fromkeys(("GGML_VULKAN", "GGML_BACKEND_DL", "BUILD_SHARED_LIBS", "CMAKE_SKIP_RPATH"), "ON")
    options |= {f"LLAMA_BUILD_{part}": "OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")}
    options |= {"GGML_NATIVE": "OFF", "CMAKE_BUILD_TYPE": "None", "CMAKE_CXX_FLAGS": "-O0 -DNDEBUG"}
    options |= {"CMAKE_PREFIX_PATH": sdk, "Vulkan_GLSLC_EXECUTABLE": compiler, "Vulkan_INCLUDE_DIR": sdk / "include"}
    run("cmake", "-S", source, "-B", build, *(f"-D{name}={value}" for name, value in options.items()))
    run("make", "-C", build, f"-j{os.cpu_count()}", "ggml-vulkan")
    (build / "bin" / target.name).resolve().rename(target)
