"""The engine's own CUDA backend on a stand-in driver, with devices CUDA0, CUDA1, ...

All host code is real: buffer sizes, the choice of kernels, the scratch pool and the error messages. No kernel runs, and
device memory reads as zeros, so every logit is 0. What the driver itself takes is a knob, not a finding.
"""

import os
import re
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.rig.engine import SITE_PACKAGES, engine_source
from tests.rig.files import built, run
from tests.rig.gpu import ACCOUNTS, NATIVE, card_variables

# Only their headers are used, and the compiler's front end.
WHEELS = ("cuda-nvcc", "cuda-runtime", "cuda-cccl", "cuda-crt", "cublas", "nvml-dev")
CUDA_VERSION = "13.0"
ARCHITECTURE = 890
DEFINES = (
    *("__CUDACC__", "__NVCC__", "__CUDACC_EXTENDED_LAMBDA__", "__NVCC_DIAG_PRAGMA_SUPPORT__=1", "NDEBUG"),
    *("__CUDACC_VER_MAJOR__=13", "__CUDACC_VER_MINOR__=0", "__CUDACC_VER_BUILD__=0"),
    *("GGML_BACKEND_DL", "GGML_BACKEND_BUILD", "GGML_BACKEND_SHARED", "GGML_SHARED", "GGML_CUDA_USE_GRAPHS"),
)


def cuda_environment(
    mib: str, folder: Path, *, context_mib: int = 0, capability: int = 89, overcommit: bool = False, nvml: bool = False
) -> dict[str, str]:
    """`context_mib` is what a process pays for each card that it touches. With `overcommit` no allocation fails."""
    variables = card_variables(mib, folder, context_mib=context_mib, capability=capability, overcommit=int(overcommit))
    variables |= {"LD_LIBRARY_PATH": str(_nvml().parent)} if nvml else {}
    return variables | {"GGML_BACKEND_PATH": str(cuda_backend())}


def cuda_backend() -> Path:
    """Its first build takes 5 to 10 minutes."""
    return built("libsimcuda.so", _link, NATIVE / "cuda_driver.cpp", ACCOUNTS)


def _nvml() -> Path:
    def build(target: Path) -> None:
        run("c++", "-std=c++17", "-shared", "-fPIC", NATIVE / "nvml.cpp", "-o", target)

    return built("libnvidia-ml.so.1", build, NATIVE / "nvml.cpp", ACCOUNTS)


def _toolkit() -> Path:
    def download(target: Path) -> None:
        wanted = (f"nvidia-{name}=={CUDA_VERSION}.*" for name in WHEELS)
        run(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", target.parent, *wanted)
        for path in target.parent.glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(target, [name for name in wheel.namelist() if re.search(r"/include/|cudafe", name)])
        next(target.glob("*/*/bin/cudafe++")).chmod(0o755)

    return next(built("cuda-toolkit", download, CUDA_VERSION).glob("nvidia/cu*"))


def _compile_backend(target: Path) -> None:
    """nvcc's host steps only. Leaving out its device steps saves most of the time and memory."""
    ggml, toolkit = engine_source() / "ggml", _toolkit()
    target.mkdir()
    pairs = _write_attention_pairs(ggml, target / "pairs.h")
    (target / "no-kernels.h").touch()
    includes = (target, ggml / "include", ggml / "src", toolkit / "include", toolkit / "include/cccl")
    flags = [
        "-std=c++17",
        "-w",
        "-fPIC",
        f"-D__CUDA_ARCH_LIST__={ARCHITECTURE}",
        *(f"-I{folder}" for folder in includes),
    ]

    def compile_one(source: Path) -> None:
        expanded, host, module = (target / f"{source.stem}.{suffix}" for suffix in ("ii", "cpp", "id"))
        first = "-include", "cuda_runtime.h", "-include", "pairs.h"
        run("gcc", *flags, "-E", "-x", "c++", *(f"-D{name}" for name in DEFINES), *first, source, "-o", expanded)
        options = "--c++17 --gnu_version=120200 -w --allow_managed --extended-lambda --m64 --parse_templates"
        names = "--orig_src_file_name", source, "--gen_c_file_name", host, "--stub_file_name", "no-kernels.h"
        run(
            toolkit / "bin/cudafe++",
            *options.split(),
            *names,
            "--gen_module_id_file",
            "--module_id_file_name",
            module,
            expanded,
        )
        run("gcc", *flags, f"-D__CUDA_ARCH__={ARCHITECTURE}", "-c", "-x", "c++", host, "-o", host.with_suffix(".o"))
        for path in (expanded, host, module):
            path.unlink()

    instances = [f"{kind}*" for kind in ("fattn-tile", "fattn-mma", "mmq", "mmf")]
    instances += [f"fattn-vec-instance-{pair}" for pair in pairs]
    patterns = ["*.cu", *(f"template-instances/{instance}.cu" for instance in instances)]
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        list(pool.map(compile_one, (path for pattern in patterns for path in (ggml / "src/ggml-cuda").glob(pattern))))


def _write_attention_pairs(ggml: Path, header: Path) -> list[str]:
    """The K and V types for which a default build has attention kernels."""
    listed = re.search(r'GGML_CUDA_FA_QUANTS "([^"]*)" CACHE', (ggml / "CMakeLists.txt").read_text())[1]
    types, pairs = (
        re.search(r"set\(FA_TYPES (.*)\)", (ggml / "cmake/common.cmake").read_text())[1].split(),
        listed.split(";"),
    )
    lines = [f"#define GGML_CUDA_FA_{k.upper()}_{v.upper()} {int(f'{k}-{v}' in pairs)}" for k in types for v in types]
    header.write_text("\n".join([f'#define GGML_CUDA_FA_QUANTS "{listed}"', *lines, ""]))
    return pairs


def _link(target: Path) -> None:
    """Kernels, and calls that the driver leaves out, become one function that returns success."""
    objects, scratch = sorted(built("cuda-objects", _compile_backend, *DEFINES).glob("*.o")), target.parent
    driver = "-std=c++17", "-O1", "-fPIC", f"-I{_toolkit() / 'include'}", "-c", NATIVE / "cuda_driver.cpp"
    run("g++", *driver, "-o", scratch / "driver.o")
    libraries = f"-L{SITE_PACKAGES / 'llama_cpp' / 'lib'}", "-lggml-base", "-ldl"
    link = "g++", "-shared", scratch / "driver.o", *objects, "-Wl,-Bsymbolic", "-o", target
    complaints = run(*link, *libraries, "-Wl,--no-undefined,--no-demangle,--warn-unresolved-symbols")
    missing = sorted(set(re.findall(r"undefined reference to .(\w+)", complaints)))
    aliases = (f'long {name}() __attribute__((alias("succeed")));' for name in missing)
    (scratch / "succeed.c").write_text("\n".join(["long succeed() { return 0; }", *aliases, ""]))
    run("gcc", "-fPIC", "-c", "succeed.c", cwd=scratch)
    run(*link, scratch / "succeed.o", *libraries, "-Wl,--no-undefined")
