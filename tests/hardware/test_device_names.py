import asyncio
import logging
import sys

import pytest

from fitserve.fit.causes import Cause, Failure
from fitserve.protocol import messages as m
from fitserve.worker.process import Worker, WorkerFailedError
from fitserve.worker.visible_gpus import EVERY_CARD, CardView, in_usual_names, with_usual_names

VIEW = CardView(("CUDA1", "CUDA3"))
ABORTS_WITH = "import os, sys; sys.stdin.buffer.read(1); print(sys.argv[1], file=sys.stderr, flush=True); os._exit(9)"


@pytest.mark.parametrize(
    ("said", "meant"),
    [
        ("copy from CUDA0 to CUDA1, by CUDA0_Split", "copy from CUDA1 to CUDA3, by CUDA1_Split"),
        ("on device 1: cudaMalloc\n current device: 0, in f", "on device 3: cudaMalloc\n current device: 1, in f"),
        ("Device 0: RTX 4090\nCUDA pool[1]: flushing", "Device 1: RTX 4090\nCUDA pool[3]: flushing"),
        ("failed to allocate RPC1[[::1]:50052] buffer", "failed to allocate [::1]:50052/1 buffer"),
        ("ggml_vulkan: device 0: lost on Vulkan0", None),
        ("CUDA_Host, CUDA12, assumed-CUDA0, /models/CUDA0/x.gguf and CUDA0.gguf", None),
    ],
)
def test_the_engines_words_name_each_device_as_we_do(said, meant):
    assert in_usual_names(said, VIEW) == (meant or said)


@pytest.mark.parametrize(
    ("said", "local", "meant"),
    [
        ("CUDA1", ["Vulkan1", "ROCm0", "ROCm1"], "ROCm1"),
        ("CUDA1", ["SIM0", "SIM1", "SIM11"], "SIM1"),
        ("CUDA1", ["Vulkan1", "CUDA0"], "CUDA1"),
        ("Vulkan0", ["CUDA0", "Vulkan0"], "Vulkan0"),
        ("RPC0[node:50052]", ["CUDA0"], "node:50052/0"),
        (None, ["CUDA0"], None),
    ],
)
def test_a_backend_that_borrows_cudas_words_keeps_its_own_name(said, local, meant):
    assert with_usual_names(Failure(Cause.RUNTIME_OOM, said), EVERY_CARD, local).device == meant


@pytest.mark.parametrize(
    ("said", "device", "meant"),
    [
        ("CUDA error: out of memory\ncurrent device: 0, in f", "CUDA1", "current device: 1, in f"),
        ("failed to allocate CUDA1 buffer of size 64", "CUDA3", "failed to allocate CUDA3 buffer of size 64"),
        ("x.cu:3: a tensor is lost in CUDA0", None, "x.cu:3: a tensor is lost in CUDA1"),
    ],
)
def test_a_crash_of_a_worker_with_hidden_cards_names_them_as_we_do(said, device, meant, caplog):
    async def crash():
        command = (sys.executable, "-c", ABORTS_WITH, said)
        worker = await Worker.start(VIEW, verbose=False, hang_seconds=30, command=command)
        with pytest.raises(WorkerFailedError) as raised:
            await asyncio.wait_for(worker.call(m.Start(), m.Started), 30)
        await worker.stop()
        return raised.value.failure

    with caplog.at_level(logging.DEBUG, "fitserve.engine"):
        failure = asyncio.run(crash())
    assert failure.device == device
    assert failure.words.endswith(meant)
    assert meant in caplog.messages
