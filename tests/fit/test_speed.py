"""What speed a plan is predicted to have, and how a head and a preference shape the plan."""

import pytest
from msgspec.structs import replace

from fitserve.fit.causes import Cause
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import HOST
from fitserve.fit.plan import NoFitError
from fitserve.fit.planner.speed import Correction, Speedometer
from fitserve.fit.planner.throughput import NOMINAL_GPU, NOMINAL_HOST, nominal_throughputs
from fitserve.fit.planner.work import work_of
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import GiB, MiB, parse_bandwidth
from tests.fit.toy import DENSE, HEADED, MOE, machine

DEVICES = {"GPU0": NOMINAL_GPU, HOST: replace(NOMINAL_HOST, bandwidth=20e9)}


def on_gpus(*layers, **settings):
    devices = tuple(f"GPU{index}" for index in range(len(layers)))
    return Settings(**{"context": 8192} | settings, devices=devices, layer_split=layers, gpu_layers=sum(layers))


def speed(toy, settings, **known):
    return Speedometer(toy.shape, DEVICES, **known).of(settings)


def test_each_device_reads_its_own_layers_and_their_cache():
    work = work_of(DENSE.shape, on_gpus(20, 10), 1024)
    assert {name: part.weights / DENSE.layer for name, part in work.items()} == {HOST: 3, "GPU0": 20, "GPU1": 10}
    assert work["GPU1"].cache == 9 * 1024 * 4096
    assert work_of(DENSE.shape, on_gpus(20, 10, kv_type="q4_0"), 1024)[HOST].cache == 3 * 1024 * 1152


def test_only_active_experts_are_read():
    assert work_of(MOE.shape, on_gpus(49, cpu_moe_layers=10), 0)[HOST].experts == 10 * MOE.experts // 16


def test_four_layers_on_the_host_cost_more_than_half_the_speed():
    whole, spilled = on_gpus(33), on_gpus(29)
    assert speed(DENSE, whole).generation == pytest.approx(500e9 / (33 * 128 * MiB), rel=0.1)
    assert speed(DENSE, whole).full_context < speed(DENSE, whole).generation
    assert Speedometer(DENSE.shape, DEVICES).cost_between(whole, spilled) == "104 -> 23 tokens a second"


def test_each_device_pays_its_own_price_for_a_layer():
    def step(gpu1):
        return Speedometer(DENSE.shape, DEVICES | {"GPU1": gpu1}).step_seconds(on_gpus(22, 11), 0)

    slow_to_launch = replace(NOMINAL_GPU, layer_seconds=NOMINAL_GPU.layer_seconds + 1e-4)
    assert step(slow_to_launch) - step(NOMINAL_GPU) == pytest.approx(10 * 1e-4)


def test_whole_layers_on_the_host_win_in_a_short_conversation_and_lose_in_a_long_one():
    meter = Speedometer(DENSE.shape, nominal_throughputs(["GPU0"]))
    whole, feed_forward = on_gpus(23), on_gpus(33, cpu_ffn_layers=26)  # each frees about 2.5 GiB at 32,768 tokens
    ratios = [meter.decode_rate(feed_forward, depth) / meter.decode_rate(whole, depth) for depth in (84, 4000, 29000)]
    assert ratios == sorted(ratios) and ratios[0] < 0.7 and ratios[-1] > 1.5


def test_prefill_takes_longer_at_depth_and_adds_up():
    meter, settings = Speedometer(DENSE.shape, DEVICES), on_gpus(33)
    first, second = (meter.prefill_seconds(settings, 8192, depth) for depth in (0, 8192))
    assert 0 == meter.prefill_seconds(settings, 0) < first < second
    assert meter.prefill_seconds(settings, 16384) == pytest.approx(first + second)


@pytest.mark.parametrize(("toy", "placement"), [(DENSE, {"cpu_ffn_layers": 32}), (MOE, {"cpu_moe_layers": 48})])
def test_a_gpu_prefills_the_weights_of_the_host_at_one_upload_a_ubatch(toy, placement):
    def seconds(tokens=4096, **more):
        return Speedometer(toy.shape, DEVICES).prefill_seconds(on_gpus(toy.shape.layers, **placement, **more), tokens)

    assert seconds(ubatch=4096) < seconds(ubatch=512) / 2 < seconds(op_offload=False) / 2
    assert seconds(8) == seconds(8, op_offload=False)


def test_a_cost_that_reading_does_not_show_is_said_in_words():
    cost = Speedometer(DENSE.shape, DEVICES).cost_between(on_gpus(33), on_gpus(33, ubatch=128))
    assert cost == "still 104 tokens a second, prompts may be slower"


def test_without_every_device_there_is_no_figure():
    meter = Speedometer(DENSE.shape, {"GPU0": NOMINAL_GPU})
    assert meter.of(on_gpus(33))
    assert (meter.of(on_gpus(32)), meter.cost_between(on_gpus(33), on_gpus(32))) == (None, "")
    assert meter.decode_rate(on_gpus(32), 100) is meter.prefill_seconds(on_gpus(32), 100) is None


def test_a_disturbed_measurement_marks_the_figures_that_rest_on_it():
    meter = Speedometer(DENSE.shape, DEVICES | {HOST: replace(NOMINAL_HOST, disturbed=True)})
    assert (meter.of(on_gpus(33)).disturbed, meter.of(on_gpus(32)).disturbed) == (False, True)
    assert meter.cost_between(on_gpus(33), on_gpus(32)).endswith("roughly")


def test_a_head_is_expected_to_pay_on_a_gpu_until_answers_say_otherwise():
    head = {"mtp": True, "speculation": 3}
    assert speed(HEADED, on_gpus(33, **head)).generation > 1.5 * speed(HEADED, on_gpus(33)).generation
    assert speed(HEADED, on_gpus(20, **head)) == speed(HEADED, on_gpus(20))
    corrected = speed(HEADED, on_gpus(33, **head), corrections={"GPU0": Correction(step_factor=2, head_gain=1)})
    assert corrected.generation == pytest.approx(speed(HEADED, on_gpus(33)).generation / 2, rel=0.01)


@pytest.mark.parametrize("text", ["936", "936GB/s", " 936 gb/s", "936GBps", "936G", "0.936TB/s"])
def test_a_bandwidth_as_people_write_it(text):
    assert parse_bandwidth(text) == pytest.approx(936e9)


@pytest.mark.parametrize("text", ["", "0", "-1", "fast", "936MB/s", "1,008GB/s", "nan"])
def test_a_bad_bandwidth_shows_a_good_one(text):
    with pytest.raises(ValueError, match="936GB/s"):
        parse_bandwidth(text)


def test_a_head_outlasts_the_cache_type_and_slots_but_not_a_named_context_or_a_layer():
    plans = [HEADED.plan(machine(tenths / 10), context=32768).settings for tenths in range(30, 80)]
    with_head = [plan for plan in plans if plan.mtp]
    assert plans[-1].rollback == plans[-1].speculation == 3
    assert {(plan.context, plan.gpu_layers) for plan in with_head} == {(32768, 33)}
    assert any(plan.kv_type == "q8_0" for plan in with_head)
    assert any(plan.gpu_layers == 33 and not plan.mtp for plan in plans)


def test_a_pinned_head_moves_layers_instead():
    settings = HEADED.plan(machine(4), mtp=True, pin=("mtp",)).settings
    assert settings.mtp and settings.rollback and settings.gpu_layers < 33


def test_a_head_that_cannot_be_had_is_reported_unless_it_is_pinned():
    broken = type(HEADED)(replace(HEADED.shape, head_problem="it is cut short"))
    for toy, ceilings, reason in (
        (DENSE, None, "has no head"),
        (broken, None, "it is cut short"),
        (HEADED, Ceilings(no_head=True), "attempt failed"),
    ):
        plan = toy.plan(machine(48), ceilings, mtp=True, context=4096)
        (change,) = plan.changes
        assert plan.causes == ({"mtp": Cause.HEAD} if toy is broken else {})
        assert (change.setting, change.effective, reason in change.reason) == ("mtp", False, True)
        with pytest.raises(NoFitError, match=reason):
            toy.plan(machine(48), ceilings, mtp=True, pin=("mtp",))


@pytest.mark.parametrize("toy", [DENSE, MOE, HEADED])
def test_a_preference_never_gives_less_of_what_it_asks_for_and_sometimes_more(toy):
    gains = set()
    for size in range(2 * GiB, 20 * GiB, 700 * MiB):
        usual, fast, long = (
            toy.plan(machine(size / GiB), prefer=prefer).settings for prefer in (None, "speed", "context")
        )
        assert speed(toy, fast).generation >= speed(toy, usual).generation
        assert long.context >= usual.context
        gains |= {"speed"} if speed(toy, fast).generation > speed(toy, usual).generation else set()
        gains |= {"context"} if long.context > usual.context else set()
    assert gains == ({"speed", "context"} if toy is MOE else {"context"})
