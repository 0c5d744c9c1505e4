"""A ggml plugin with devices SIM0, SIM1, ... that compute on the CPU and fail with CUDA's messages.

It says nothing about a real GPU's speed, and NVML does not see it.
"""

from pathlib import Path

from tests.rig.engine import SITE_PACKAGES, engine_source
from tests.rig.files import built, replace, run

SOURCE = Path(__file__).with_name("simgpu.cpp")
KNOBS = {
    "expand_kib": "extra attention workspace a token, which a dry run sees",
    "pool_kib": "scratch memory a token, which no dry run sees; its lack is an abort",
    "fault": "'split' aborts on partial offload, 'nan' returns NaN logits",
}


def simulated_gpu() -> Path:
    return built("libsimgpu.so", _compile, SOURCE)


def gpu_environment(mib: str, folder: Path, *, hollow: bool, **knobs: object) -> dict[str, str]:
    """The variables to add for one device of each size in `mib` ("16303,8192").

    Processes with the same `folder` share the devices. A hollow device keeps no data and computes nothing, so
    gigabytes cost no RAM and no time, and its logits are a fixed pattern.
    """
    if unknown := {name.lower() for name in knobs} - KNOBS.keys():
        raise TypeError(f"unknown knobs {sorted(unknown)}; there are {KNOBS}")
    folder.mkdir(parents=True, exist_ok=True)
    values = {"mib": mib, "dir": folder, "hollow": int(hollow)} | knobs
    variables = {f"SIMGPU_{name.upper()}": str(value) for name, value in values.items()}
    return variables | {"GGML_BACKEND_PATH": str(simulated_gpu())}


def set_tenant(folder: Path, mib: int, device: int = 0) -> None:
    """Have another program hold this much, visibly."""
    replace(folder / f"SIM{device}.tenant", mib)


def set_hidden(folder: Path, mib: int, device: int = 0) -> None:
    """Report this much as free but never give it. Past what is free, it aborts the next computation."""
    replace(folder / f"SIM{device}.hidden", mib)


def _compile(target: Path) -> None:
    ggml = engine_source() / "ggml"
    includes = (f"-I{ggml / 'include'}", f"-I{ggml / 'src'}")
    libraries = (f"-L{SITE_PACKAGES / 'llama_cpp' / 'lib'}", "-lggml", "-lggml-base")
    run("c++", "-std=c++17", "-O1", "-shared", "-fPIC", *includes, SOURCE, *libraries, "-o", target)
