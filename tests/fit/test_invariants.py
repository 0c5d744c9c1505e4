import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fitserve.fit.attempt import Attempt
from fitserve.fit.budget import Limits, budget_for
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.learned_limits import Ceilings, LearnedLimits
from fitserve.fit.memory import HOST, Device, Hardware, Host
from fitserve.fit.plan import NoFitError
from fitserve.fit.planner.defaults import with_derived
from fitserve.fit.planner.estimates import Estimator
from fitserve.fit.planner.planner import make_plan
from fitserve.fit.recovery.retry import learn
from fitserve.fit.settings import PINNABLE, RequestedSettings
from fitserve.fit.sizes import GiB, MiB
from tests.fit.toy import DENSE, EMBEDDING, HEADED, HYBRID, MOE, RECURRENT, SLIDING, WITH_DRAFT, fits, machine

NAMED = ("context", "ubatch", "gpu_layers", "kv_type", "parallel")
STEP_UP = {
    "context": lambda now, wanted: min(wanted, now + 256),
    "ubatch": lambda now, wanted: min(wanted, now * 2),
    "gpu_layers": lambda now, _: now + 1,
    "parallel": lambda now, _: now + 1,
    "speculation": lambda now, wanted: min(wanted, max(8, now * 2)),
    "cpu_moe_layers": lambda now, _: now - 1,
    "cpu_ffn_layers": lambda now, _: now - 1,
}
seeded = settings(derandomize=True, max_examples=200, phases=[Phase.generate], deadline=None, database=None)

toys = st.sampled_from([DENSE, MOE, SLIDING, RECURRENT, HEADED, HYBRID])
sizes = st.integers(0, 480).map(lambda tenths: tenths / 10)
budgets = st.builds(
    lambda gpus, ram, limited, gbps: machine(*gpus, ram=ram, limited=limited, gbps=gbps),
    st.lists(sizes, max_size=3),
    sizes,
    st.booleans(),
    st.lists(st.sampled_from([None, 300, 500, 900]), min_size=3, max_size=3),
)
ceilings = st.builds(
    Ceilings,
    ubatch=st.sampled_from([None, 64, 256, 2048]),
    parallel=st.sampled_from([None, 1]),
    no_partial_offload=st.booleans(),
    no_risky_options=st.booleans(),
)
requests = st.builds(
    RequestedSettings,
    context=st.none() | st.integers(16384, 131072),
    ubatch=st.sampled_from([None, 128, 1024, 8192]),
    gpu_layers=st.none() | st.integers(0, 33),
    kv_type=st.sampled_from([None, "f16", "q4_0", "q8_0/q5_1"]),
    swa_full=st.sampled_from([None, True]),
    parallel=st.none() | st.integers(1, 8),
    min_context=st.sampled_from([None, 512, 16384]),
    pin=st.lists(st.sampled_from(NAMED), max_size=2).map(tuple),
    prefer=st.sampled_from([None, None, "speed", "context"]),
    strict=st.sampled_from([False, False, False, True]),
)


def planned(toy, requested, budget, ceilings):
    try:
        return make_plan(requested, toy.shape, budget, ceilings, toy.dry_run)
    except NoFitError:
        assume(False)


@seeded
@given(toys, requests, budgets, ceilings)
def test_the_result_fits_and_keeps_to_floors_pins_and_ceilings(toy, requested, budget, ceilings):
    plan = planned(toy, requested, budget, ceilings)
    chosen = plan.settings
    assert plan.memory == toy.dry_run(chosen)
    assert fits(plan.memory, budget, paging=plan.pages_from_disk, prompt_cache=chosen.prompt_cache)
    assert chosen.context >= (requested.min_context or 2048)
    assert chosen.ubatch <= (ceilings.ubatch or chosen.ubatch)
    assert chosen.parallel <= (ceilings.parallel or chosen.parallel)
    assert sum(chosen.layer_split) == chosen.gpu_layers
    if ceilings.no_partial_offload:
        assert not chosen.gpu_layers or chosen.all_on_gpus(toy.shape.layers)
    reported = {change.setting for change in plan.changes}
    for name in NAMED:
        if requested.pins(name):
            assert getattr(chosen, name) == getattr(plan.wanted, name)
        if requested.names(name):
            assert (getattr(chosen, name) != getattr(requested, name)) == (name in reported)


pinning = st.builds(
    RequestedSettings,
    context=st.sampled_from([None, 8, 1024, 16384, 131072]),
    ubatch=st.sampled_from([None, 4, 1024, 16384, 65536]),
    gpu_layers=st.sampled_from([None, None, 0, 10]),
    cpu_moe_layers=st.sampled_from([None, None, 10]),
    cpu_ffn_layers=st.sampled_from([None, None, 10]),
    moe_cache=st.sampled_from([None, None, GiB]),
    speculation=st.sampled_from([None, None, 8]),
    prompt_cache=st.sampled_from([None, None, GiB]),
    load_mode=st.sampled_from([None, None, "mlock"]),
    pin=st.lists(st.sampled_from(PINNABLE), min_size=1, max_size=3).map(tuple),
)


@settings(seeded, suppress_health_check=[HealthCheck.filter_too_much])
@given(toys | st.sampled_from([EMBEDDING, WITH_DRAFT]), pinning, budgets, ceilings)
def test_a_pin_is_kept_unless_the_plan_has_no_use_for_it(toy, requested, budget, ceilings):
    plan = planned(toy, requested, budget, ceilings)
    chosen = plan.settings
    has_no_use = {
        "moe_cache": chosen.all_on_gpus(toy.shape.layers),
        "cpu_moe_layers": not chosen.devices or not toy.shape.experts,
        "cpu_ffn_layers": not chosen.devices or not toy.ffn,
        "devices": bool(chosen.devices),  # for a GPU that gets no layer
    }
    reported = {change.setting for change in plan.changes}
    for name in requested.pin:
        pinned = requested.named.get(name, getattr(plan.wanted, name))
        if getattr(chosen, name) != pinned:
            assert has_no_use.get(name), name
            assert name in reported or name in ("cpu_moe_layers", "cpu_ffn_layers")
    if chosen.draft and "draft" in requested.pin:
        assert chosen.speculation


@seeded
@given(toys, requests, budgets)
def test_settings_that_fit_come_back_unchanged(toy, requested, budget):
    plan = planned(toy, requested, budget, Ceilings())
    estimate = (
        Estimator(toy.shape, budget, Ceilings(), toy.dry_run).estimate(plan.wanted)
        if budget.devices or not requested.gpu_layers
        else None
    )
    if estimate and estimate.fits:
        assert [change for change in plan.changes if "faster cards" not in change.reason] == []


@seeded
@given(toys, requests, sizes, sizes)
def test_no_setting_is_lower_than_it_needs_to_be(toy, requested, gpu, ram):
    budget = machine(gpu, ram=ram, limited=True)
    plan = planned(toy, requested, budget, Ceilings())
    assume(not plan.pages_from_disk and plan.settings.devices and not plan.settings.moe_cache)
    assume(not (plan.settings.cpu_moe_layers and requested.ubatch))  # there the rest is the expert cache's
    estimator = Estimator(toy.shape, budget, Ceilings(), toy.dry_run)
    for change in plan.changes:
        now, wanted = change.effective, change.requested
        one_step_up = STEP_UP[change.setting](now, wanted) if change.setting in STEP_UP else wanted
        better = with_derived(replace(plan.settings, **{change.setting: one_step_up}), requested, toy.shape)
        follows_another = change.setting == "mtp" and not plan.settings.speculation
        assert follows_another or not estimator.estimate(better).fits, change


def hardware_with(gpus, hidden):
    devices = tuple(
        Device(name=f"GPU{i}", total=size * GiB, free=size * GiB, allocatable=max(0, size - hidden) * GiB)
        for i, size in enumerate(gpus)
    )
    return Hardware(devices, Host(total=32 * GiB, free=30 * GiB))


@settings(seeded, max_examples=60)
@given(toys, requests, st.lists(st.integers(1, 24), max_size=2), st.integers(0, 8), st.data())
def test_retries_never_repeat_settings_that_ran_out_of_memory_and_they_end(toy, requested, gpus, hidden, data):
    hardware, learned, tried = hardware_with(gpus, hidden), LearnedLimits(), []
    passing = Cause.SPILL  # its neighbour may be gone, so the same settings are worth another try
    cause = data.draw(st.sampled_from([cause for cause in Cause if cause.row.out_of_memory and cause is not passing]))
    while learned is not None:
        budget = budget_for(hardware, Limits(), learned.corrections, {}, {})
        try:
            plan = make_plan(requested, toy.shape, budget, learned.ceilings, toy.dry_run)
        except NoFitError:
            return
        assert plan.settings not in tried
        tried.append(plan.settings)
        assert len(tried) < 120
        failure = Failure(cause, data.draw(st.sampled_from([None, *plan.settings.devices])))
        attempt = Attempt(
            started=0,
            outcome="failed",
            settings=plan.settings,
            predicted=plan.memory,
            pages_from_disk=plan.pages_from_disk,
            failure=failure,
        )
        learned = learn(attempt, requested, toy.shape, hardware, learned)


def after(cause, *, learned=None, hidden=0, device=None, gpus=(16,), **requested):
    hardware, learned = hardware_with(gpus, hidden), learned or LearnedLimits()
    plan = DENSE.plan(budget_for(hardware, Limits(), learned.corrections, {}, {}), learned.ceilings, **requested)
    attempt = Attempt(
        started=0, outcome="failed", settings=plan.settings, predicted=plan.memory, failure=Failure(cause, device)
    )
    return learn(attempt, RequestedSettings(**requested), DENSE.shape, hardware, learned)


def test_a_measurement_that_explains_the_failure_is_the_whole_correction():
    corrections = after(Cause.KV_CACHE, hidden=4).corrections
    assert (corrections.withheld, corrections.caps) == ({"GPU0": 4 * GiB}, {})


def test_a_failure_that_nothing_explains_takes_a_quarter_off():
    assert after(Cause.KV_CACHE).corrections.caps["GPU0"] == pytest.approx(0.75 * (16 * GiB - 512 * MiB), rel=0.01)


@pytest.mark.parametrize(
    ("named", "blamed"), [("GPU1", "GPU1"), ("CUDA1", "GPU1"), ("CUDA_Host", HOST), ("CPU_REPACK", HOST)]
)
def test_the_device_that_the_log_names_is_the_one_corrected(named, blamed):
    assert list(after(Cause.WEIGHTS, device=named, gpus=(16, 16)).corrections.caps) == [blamed]


def test_compute_caps_ubatch_only_while_it_is_over_256():
    assert after(Cause.COMPUTE, ubatch=4096, context=8192).ceilings.ubatch == 2048
    assert after(Cause.COMPUTE, ubatch=256).ceilings.ubatch is None


def test_unexplained_aborts_widen_every_gpus_margin_and_lower_ubatch_ever_faster():
    learned, ubatches = None, []
    named = {"ubatch": 8192, "context": 8192, "devices": ("GPU0", "GPU1")}
    for _ in range(4):
        learned = after(Cause.RUNTIME_OOM, learned=learned, device="GPU1", gpus=(24, 24), **named)
        ubatches.append(learned.ceilings.ubatch)
    assert ubatches == [4096, 1024, 256, 128]
    assert learned.corrections.margin_doublings == {"GPU0": 4, "GPU1": 4}


def test_bad_output_drops_risky_options_then_the_device_then_gives_up():
    first = after(Cause.BAD_OUTPUT, kv_type="q4_0")
    assert (first.ceilings.no_risky_options, first.ceilings.dropped_devices) == (True, ())
    second = after(Cause.BAD_OUTPUT, learned=first, kv_type="q4_0")
    assert second.ceilings.dropped_devices == ("GPU0",)
    assert after(Cause.BAD_OUTPUT, learned=second, kv_type="q4_0") is None


def test_a_lost_device_gets_one_more_try():
    first = after(Cause.DEVICE_LOST)
    assert (first.ceilings, first.corrections) == (LearnedLimits().ceilings, LearnedLimits().corrections)
    assert after(Cause.DEVICE_LOST, learned=first).ceilings.dropped_devices == ("GPU0",)


def test_an_outgrown_graph_caps_ubatch_and_then_slots():
    first = after(Cause.GRAPH_REALLOC)
    assert (first.ceilings.ubatch, after(Cause.GRAPH_REALLOC, learned=first).ceilings.parallel) == (256, 1)


def test_an_unknown_crash_gets_one_smaller_try_and_a_bad_file_none():
    assert after(Cause.UNKNOWN, learned=after(Cause.UNKNOWN)) is None
    assert after(Cause.NOT_MEMORY) is None
