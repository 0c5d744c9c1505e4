"""What the proof computes, and what is made of its timings."""

from types import SimpleNamespace

import numpy as np
import pytest

from fitserve.engine.batch_cost import BatchCost
from fitserve.engine.measure import proof
from fitserve.engine.measure.dry_run import vulkan_attention_bytes
from fitserve.fit.memory import ModelShape
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import MiB

ON_GPU = {"context": 8192, "gpu_layers": 33, "devices": ("GPU",), "speculation": 63}


class TimedContext:
    """Its steps take time on a clock of its own."""

    def __init__(self, monkeypatch, token_seconds, *, upload=0.0, compile_seconds=0.0, **settings):
        self.settings, self.steps, self.now = Settings(**ON_GPU | settings), [], 0.0
        self.file = SimpleNamespace(
            shape=ModelShape(blocks=32, trained_context=8192), vocabulary=SimpleNamespace(size=9)
        )
        self._seconds = lambda size: size * token_seconds + upload * (size >= 32) + compile_seconds * (not self.steps)
        monkeypatch.setattr(proof, "time", SimpleNamespace(monotonic=lambda: self.now))

    def decode(self, pieces):
        size = sum(len(piece.tokens) for piece in pieces)
        self.now += self._seconds(size)
        self.steps.append((size, sum(piece.outputs for piece in pieces)))
        return True

    def logits(self, _):
        return np.zeros(9, np.float32)

    def clear(self):
        pass

    def truncate(self, *_):
        return True


def test_every_shape_of_step_is_computed(monkeypatch):
    context = TimedContext(monkeypatch, 1e-4)
    proof.prove(context)
    assert set(context.steps) == {(512, 1), (4, 4), (1, 1)}
    proof.prove_drafts(context)
    assert context.steps[-1] == (67, 67) == (context.settings.outputs,) * 2


@pytest.mark.parametrize("settings", [{}, {"cpu_moe_layers": 20, "ubatch": 4096, "batch": 4096}])
def test_compiling_kernels_is_no_measure_of_speed(monkeypatch, settings):
    context = TimedContext(monkeypatch, 1e-3, compile_seconds=90, **settings)
    assert proof.prove(context).batch_cost.seconds(1000) == pytest.approx(1)
    assert (context.settings.ubatch, 1) in context.steps


def test_uploading_experts_is_not_spread_over_a_few_tokens(monkeypatch):
    context = TimedContext(monkeypatch, 5e-4, upload=0.8, cpu_moe_layers=20, ubatch=4096, batch=4096)
    cost = proof.prove(context).batch_cost
    for _ in range(5):
        cost.record(size := cost.fair_tokens, 0.8 + size * 5e-4)
    assert cost.fair_tokens == pytest.approx(1600, abs=2)


@pytest.mark.parametrize(("token_seconds", "tokens"), [(1e-4, 2000), (0.1, 64)])
def test_without_uploads_a_prompt_holds_answers_up_for_a_fifth_of_a_second(token_seconds, tokens):
    assert BatchCost(token_seconds).fair_tokens == pytest.approx(tokens, abs=1)


@pytest.mark.parametrize(
    ("kv_type", "cache_mib", "card", "more", "mib"),
    [
        ("q8_0", 8704, "NVIDIA GeForce RTX 3060", {}, 512),
        ("f16", 16384, "AMD Radeon RX 7900 XT (RADV NAVI31)", {}, 512),
        ("f16", 16384, "NVIDIA GeForce RTX 3060", {}, 0),
        ("f16", 16384, "AMD Radeon RX 7900 XT (RADV NAVI31)", {"flash_attn": "off"}, 0),
        ("q8_0", 8704, "Intel(R) Arc(tm) B580", {"ubatch": 32}, 0),
    ],
)
def test_vulkans_copy_of_one_layer_is_allowed_for(kv_type, cache_mib, card, more, mib):
    log = f"llama_kv_cache: size = {cache_mib}.00 MiB (131072 cells,  32 layers,  4/1 seqs), K ({kv_type}): 1 MiB"
    assert vulkan_attention_bytes(log, Settings(context=131072, kv_type=kv_type, **more), card) == mib * MiB
