import dataclasses

import pytest
from msgspec.structs import replace

from fitserve.fit.budget import Budget, DeviceBudget
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import ModelShape, usage_on
from fitserve.fit.plan import NoFitError
from fitserve.fit.sizes import GiB, MiB
from tests.fit.toy import DENSE, EMBEDDING, HEADED, MOE, RECURRENT, SLIDING, Toy, machine


def changed(plan):
    return {change.setting: change.effective for change in plan.changes}


def test_automatic_context_takes_what_is_left_and_nothing_else_gives():
    plan = DENSE.plan(machine(16))
    assert list(changed(plan)) == ["context"]
    assert 16 * GiB - usage_on(plan.memory, "GPU0").total < 40 * MiB


def test_the_full_sliding_cache_goes_before_any_context():
    assert changed(SLIDING.plan(machine(16), context=262144, swa_full=True)) == {"swa_full": False}


def test_ubatch_and_cache_type_go_before_a_named_context():
    settings = DENSE.plan(machine(13), context=131072).settings
    assert (settings.context, settings.kv_type, settings.gpu_layers) == (131072, "q8_0", 33)


def test_a_cut_to_a_named_context_says_how_to_move_layers_instead():
    (change,) = (c for c in DENSE.plan(machine(8), context=131072).changes if c.setting == "context")
    assert "--pin context" in change.reason
    settings = DENSE.plan(machine(8), context=131072, pin=("context",)).settings
    assert settings.context == 131072
    assert 0 < settings.gpu_layers < 33


def test_a_stretched_model_holds_what_yarn_makes_of_its_original_context():
    plan = DENSE.plan(machine(8), context=600_000, rope_scale=4.0, yarn_orig_ctx=65536)
    (change,) = (c for c in plan.changes if c.setting == "context")
    assert "the model holds 262,144 tokens at most" in change.reason


def test_a_pinned_ubatch_holds_the_context_up():
    settings = DENSE.plan(machine(ram=6), ubatch=16384, pin=("ubatch",)).settings
    assert settings.context >= settings.ubatch == 16384
    assert DENSE.plan(machine(), ubatch=65536, pin=("ubatch",)).settings.context == 65536
    with pytest.raises(NoFitError, match="unpin ubatch"):
        DENSE.plan(machine(ram=2), ubatch=16384, pin=("ubatch",))


@pytest.mark.parametrize(
    ("toy", "named", "pin"),
    [
        (DENSE, {"context": 2048, "ubatch": 4096}, "ubatch"),
        (EMBEDDING, {"context": 4096, "ubatch": 512}, "context"),
        (HEADED, {"speculation": 8, "ubatch": 4}, "speculation"),
    ],
)
def test_a_pin_that_another_setting_contradicts_is_refused(toy, named, pin):
    assert getattr(toy.plan(machine(48), **named).settings, pin) < named[pin]
    with pytest.raises(NoFitError, match=f"{pin} is pinned, but .*ubatch"):
        toy.plan(machine(48), **named, pin=(pin,))


def test_a_pinned_expert_cache_does_not_go_with_its_gpu():
    with pytest.raises(NoFitError, match="unpin moe_cache"):
        MOE.plan(machine(0.5), moe_cache=GiB, pin=("moe_cache",))


def test_a_soft_least_context_moves_layers_but_never_refuses():
    assert DENSE.plan(machine(5.5)).settings.context < 32768
    settings = DENSE.plan(machine(5.5), soft_min_context=32768).settings
    assert settings.context >= 32768 and not settings.all_on_gpus(33)
    small = machine(ram=5.5)
    assert DENSE.plan(small, soft_min_context=32768).settings == DENSE.plan(small).settings
    assert DENSE.plan(machine(16), soft_min_context=32768, context=4096).settings.context == 4096


def test_experts_move_before_layers_and_only_as_many_as_needed():
    plan = MOE.plan(machine(12))
    assert (plan.settings.gpu_layers, plan.settings.context >= 32768) == (49, True)
    assert 12 * GiB - usage_on(plan.memory, "GPU0").total < MOE.experts


def test_each_gpu_is_filled_to_its_own_budget():
    plan = MOE.plan(machine(9, 3))
    assert plan.settings.cpu_moe_layers > 0
    assert all(size * GiB - usage_on(plan.memory, f"GPU{i}").total < 700 * MiB for i, size in enumerate((9, 3)))


def test_a_gpu_too_small_for_a_layer_is_left_out():
    assert DENSE.plan(machine(24, 0.05), context=8192).settings.devices == ("GPU0",)


@pytest.mark.parametrize("layers", [-1, 33, 99999999])
def test_more_layers_than_there_are_is_no_change(layers):
    assert not DENSE.plan(machine(48), gpu_layers=layers).changes


def test_a_context_past_the_trained_one_needs_rope_scaling():
    (change,) = DENSE.plan(machine(80), context=200000).changes
    assert (change.effective, "--rope-scaling" in change.reason) == (131072, True)
    assert DENSE.plan(machine(80), context=200000, rope_scaling="yarn", rope_scale=2).settings.context == 200000


def test_spare_gpu_memory_goes_to_whichever_of_ubatch_and_expert_cache_is_not_named():
    faster_prompts = MOE.plan(machine(16), cpu_moe_layers=48, moe_cache=4 * GiB).settings
    faster_answers = MOE.plan(machine(16), cpu_moe_layers=48, ubatch=4096).settings
    assert (faster_prompts.ubatch, faster_prompts.moe_cache) == (8192, 4 * GiB)
    assert (faster_answers.ubatch, faster_answers.moe_cache > 10 * GiB) == (4096, True)


def test_automatic_context_in_ram_stops_early_unless_the_ram_is_ours():
    assert DENSE.plan(machine()).settings.context == 32768
    assert DENSE.plan(machine(limited=True)).settings.context == 131072


def test_weights_larger_than_ram_page_from_disk_rather_than_being_refused():
    plan = MOE.plan(machine(ram=6), load_mode="mlock")
    assert plan.pages_from_disk
    assert (plan.settings.context, plan.settings.repack, plan.settings.load_mode) == (8192, False, "mmap")


def test_unified_memory_must_fit_the_host_too_except_where_firmware_reserved_it():
    def plan(reserved):
        gpu = DeviceBudget("GPU0", 48 * GiB, unified=True, reserved=reserved)
        return DENSE.plan(Budget((gpu,), 7 * GiB), context=131072)

    assert plan(reserved=0).settings.context < 50000
    assert plan(reserved=48 * GiB).settings.context == 131072


def test_other_machines_are_used_only_when_local_devices_cannot_hold_the_model():
    def devices(local):
        remote = DeviceBudget("far:1/0", 24 * GiB, remote=True)
        return DENSE.plan(Budget((DeviceBudget("GPU0", local * GiB), remote), 64 * GiB)).settings.devices

    assert (devices(local=8), devices(local=3)) == (("GPU0",), ("far:1/0", "GPU0"))


def test_the_draft_goes_first_and_the_projector_before_a_small_context():
    shape = replace(DENSE.shape, has_draft=True, has_projector=True, min_ubatch=1024)
    toy = dataclasses.replace(DENSE, shape=shape, projector=1200 * MiB, draft=GiB)
    assert changed(toy.plan(machine(10.2), context=32768)) == {"ubatch": 1024, "draft": False}
    tight = toy.plan(machine(5.8)).settings
    assert (tight.projector_on_gpu, tight.gpu_layers, tight.ubatch) == (False, 33, 1024)
    assert tight.context >= 8192


def test_an_embedding_models_ubatch_is_its_context():
    settings = Toy(ModelShape(blocks=12, trained_context=8192, embedding=True)).plan(machine(ram=2.6)).settings
    assert settings.ubatch == settings.context < 8192


def test_no_partial_offload_means_all_or_none():
    assert DENSE.plan(machine(3), Ceilings(no_partial_offload=True)).settings.devices == ()


def test_a_cache_type_that_the_engine_refuses_is_skipped():
    assert DENSE.plan(machine(6), flash_attn="off").settings.kv_type == "f16"


def test_a_recurrent_model_does_not_speculate():
    assert changed(RECURRENT.plan(machine(80), speculation=8)) == {"speculation": 0}


def test_when_nothing_fits_it_says_what_is_missing_and_what_would_help():
    with pytest.raises(NoFitError, match=r"need [\d,]+ MiB more on GPU0 .*unpin context, gpu_layers"):
        DENSE.plan(machine(4), context=65536, gpu_layers=-1, strict=True)


def test_an_unknown_device_lists_the_known_ones():
    with pytest.raises(NoFitError, match="GPU0, none"):
        DENSE.plan(machine(4), devices=("CUDA7",))


def test_no_pin_is_advised_for_a_context_that_the_model_cannot_hold():
    (reason,) = (
        change.reason for change in DENSE.plan(machine(6), context=200_000).changes if change.setting == "context"
    )
    assert "holds 131,072 tokens" in reason and "--pin" not in reason
