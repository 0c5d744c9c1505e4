"""Load the installed build of the engine or another, or say why it cannot be. This runs before the binding's import."""

import ctypes
import os
import re
import shlex
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeVar

from fitserve.protocol.errors import BadInputError

T = TypeVar("T")

PLACES = ("", "lib", "lib64", "bin", "build/bin", "llama_cpp/lib")
SUFFIXES = ("so", "dylib")
LIBRARY_VARIABLES = ("LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB")
TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")

MISSING_LIBRARY = re.compile(r"([\w.+-]+): cannot open shared object file")
CUDA_LIBRARY = re.compile(r"lib(?:cudart|cublas|cublasLt)\.so\.(\d+)")
REINSTALL = "install what it needs, or install the engine again with ENGINE=source, as docs/installing.md says"
ROCM_FIX = "install ROCm's HIP runtime and hipBLAS, in the release that the engine was built for"
LIBRARY_FIXES = {
    "libcuda": "install NVIDIA's driver, or give the container a GPU (docker run --gpus all), or use a CPU build",
    "libvulkan": "install the Vulkan loader and a driver (on Debian: apt install libvulkan1 mesa-vulkan-drivers)",
    "libgomp": "install GCC's OpenMP runtime (on Debian: apt install libgomp1)",
    "libamdhip64": ROCM_FIX,
    "libhipblas": ROCM_FIX,
    "librocblas": ROCM_FIX,
}


class Version(NamedTuple):
    release: str
    commit: str  # "unknown" in a build made without git

    def __str__(self) -> str:
        return f"{self.release} (commit {self.commit})"

    def matches(self, other: "Version") -> bool:
        if "unknown" in (self.commit, other.commit):  # then a missing function is the only other sign of a wrong build
            return self.release == other.release
        return self.commit[:7] == other.commit[:7]


PINNED = Version("1.0.0", "f5e6915")  # the llama.cpp in our llama-cpp-python, whose structs the binding mirrors


def use_installed() -> None:
    """Load the engine that was installed with the binding, or raise `BadInputError` with the cause and the fix."""
    try:
        _with_cuda_libraries(partial(import_module, "fitserve.engine.binding.library"))
    except (OSError, RuntimeError, ImportError, AttributeError) as error:
        problem = _missing_library(error) or f"cannot be loaded ({error}); {REINSTALL}"
        raise BadInputError(f"the engine {problem}") from None


def use(folder: Path, warn: Callable[[str], None]) -> None:
    """Load the build in `folder`. One of another version is refused before anything else of it is called."""
    candidates = (folder / place / f"libllama.{suffix}" for place in PLACES for suffix in SUFFIXES)
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        raise BadInputError(f"--engine {folder} holds no libllama; name a build made with -DBUILD_SHARED_LIBS=ON")
    advice = f"build llama.cpp at commit {PINNED.commit}"
    try:
        library, backend_problems = _load(path)
        version = version_of(library)
        if not version.matches(PINNED):
            raise BadInputError(f"--engine {folder} is llama.cpp {version}, and fitserve needs {PINNED}; {advice}")
        os.environ.update(dict.fromkeys(LIBRARY_VARIABLES, str(path.parent)))
        import_module("fitserve.engine.binding.library")
    except OSError as error:
        problem = _missing_library(error) or f"cannot be loaded ({error}); install what it needs, or {advice}"
        raise BadInputError(f"--engine {folder} {problem}") from None
    except AttributeError as error:
        raise BadInputError(f"--engine {folder} is not llama.cpp {PINNED} ({error}); {advice}") from None
    for problem in backend_problems:
        warn(f"--engine {folder} runs without {problem}")


def version_of(library: ctypes.CDLL) -> Version:
    def text(name: str) -> str:
        if not hasattr(library, name):
            return "unknown"
        function = ctypes.CFUNCTYPE(ctypes.c_char_p)((name, library))
        return (function() or b"unknown").decode(errors="replace")

    release, _, _ = text("llama_version").partition("-")
    return Version(release, text("ggml_commit").removesuffix("-dirty"))


def _load(path: Path) -> tuple[ctypes.CDLL, list[str]]:
    """Load libllama, and say which separate backends lack CUDA's libraries. The engine would skip those in silence.

    What it links to comes first, since an installed build has no search path and would find the system's.
    """
    problems = {}
    for pattern in ("libggml-base", "libggml-*", "libggml"):
        for library in sorted(path.parent.glob(pattern + path.suffix)):
            try:
                _with_cuda_libraries(partial(ctypes.CDLL, str(library)))
            except OSError as error:
                if CUDA_LIBRARY.match(_missing_name(error)):
                    problems[library] = f"{library.name}, which {_missing_library(error)}"
    return _with_cuda_libraries(partial(ctypes.CDLL, str(path))), list(problems.values())


def _with_cuda_libraries(load: Callable[[], T]) -> T:
    """Call `load`, and give it CUDA's libraries from places that the system's loader does not search."""
    given = set()
    while True:
        try:
            return load()
        except (OSError, RuntimeError) as error:
            name = _missing_name(error)
            path = _find_cuda_library(name) if CUDA_LIBRARY.match(name) else None
            if path is None or path in given:
                raise
            given.add(path)
            _with_cuda_libraries(partial(ctypes.CDLL, str(path)))  # the loader then knows it by its name


def _find_cuda_library(name: str) -> Path | None:
    """Look for a library among NVIDIA's Python packages, and then in the toolkits."""
    packages = (folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/lib")))
    toolkits = [Path(os.environ[variable]) for variable in TOOLKIT_VARIABLES if os.environ.get(variable)]
    toolkits += sorted(Path("/usr/local").glob("cuda*"))
    folders = [*packages, *(toolkit / place for toolkit in toolkits for place in ("lib64", "lib"))]
    for folder in folders:
        if os.access(folder / name, os.R_OK):
            return folder / name
    return None


def _missing_name(error: Exception) -> str:
    missing = MISSING_LIBRARY.search(str(error))
    return missing[1] if missing else ""


def _missing_library(error: Exception) -> str:
    """Say what the engine needs and how to get it. Empty unless the error is about a library that fitserve knows."""
    name = _missing_name(error)
    if cuda := CUDA_LIBRARY.match(name):
        requirement = f"cuda-toolkit[cudart,cublas]=={cuda[1]}.*"
        return f"needs CUDA {cuda[1]}'s runtime and cuBLAS, but {name} is missing; run: {_install_command(requirement)}"
    if fix := LIBRARY_FIXES.get(name.partition(".")[0]):
        return f"needs {name}, which is missing; {fix}"
    return ""


def _install_command(requirement: str) -> str:
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", requirement])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, requirement])  # uv's environments lack pip
