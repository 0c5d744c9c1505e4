"""What fitserve and llama-server each choose for the hollow models, with nothing named."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.servers import Setup, heading, row, running
from tests import rig

MODELS = ("llama3-8b", "gemma4-12b", "qwen35-9b-1m", "qwen3-30b-a3b")
GPU_GIB = (6, 8, 12, 16, 24, 48)


def fitserve_choice(model: str, mib: int) -> tuple[dict, float]:
    """The settings, and how long the full report takes, alternatives included."""
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | rig.gpu_environment(str(mib), Path(scratch), hollow=True)
        command = [sys.executable, "-m", "fitserve", "plan", str(rig.model(model))]
        plan = json.loads(subprocess.run([*command, "--json"], env=env, capture_output=True, check=True).stdout)
        started = time.perf_counter()
        subprocess.run(command, env=env, capture_output=True, check=True)
        return plan["settings"], time.perf_counter() - started


def llama_server_choice(model: str, mib: int) -> tuple[int, str]:
    """Its context, and its layers on the GPU as in "30/49"."""
    with running("llama-server --no-warmup --no-repack -lv 4", Setup(model, gpu_mib=mib)) as server:
        context = server.get("/props")["default_generation_settings"]["n_ctx"]
        return context, re.findall(r"offloaded (\d+/\d+) layers", server.log.read_text(errors="replace"))[-1]


def fitting() -> None:
    heading("Model", "GPU", "Context", "Layers", "Cache", "`plan` takes", "llama-server: context", "Layers")
    for model in MODELS:
        for gib in GPU_GIB:
            settings, seconds = fitserve_choice(model, gib * 1024)
            context, layers = llama_server_choice(model, gib * 1024)
            placed = f"{settings['gpu_layers']}/{layers.partition('/')[2]}"
            if settings["cpu_moe_layers"]:
                placed += f", experts of {settings['cpu_moe_layers']} on the host"
            if settings["cpu_ffn_layers"]:
                placed += f", FFN of {settings['cpu_ffn_layers']} on the host"
            chosen = f"{settings['context']:,}", placed, settings["kv_type"], f"{seconds:.1f} s"
            row(model, f"{gib} GiB", *chosen, f"{context:,}", layers)
