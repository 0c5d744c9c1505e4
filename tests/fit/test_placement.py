"""Where the weights go: whole layers or their feed-forward part, on which cards, and how the host holds the rest."""

import pytest

from fitserve.fit.attempt import Attempt
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.learned_limits import Ceilings, LearnedLimits
from fitserve.fit.memory import HOST, Hardware, Host, usage_on
from fitserve.fit.plan import NoFitError
from fitserve.fit.planner.card_choice import uses_a_slower_card
from fitserve.fit.planner.ranking import step_seconds
from fitserve.fit.planner.work import work_of
from fitserve.fit.recovery.comeback import is_step_up
from fitserve.fit.recovery.fallbacks import named_losses
from fitserve.fit.recovery.retry import learn
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sharing import sacrifices
from fitserve.fit.sizes import GiB
from tests.fit.toy import DENSE, HEADED, HYBRID, MOE, machine


def test_feed_forward_weights_on_the_host_leave_the_cache_on_the_gpu():
    plan = DENSE.plan(machine(16), cpu_ffn_layers=10, context=32768)
    assert (plan.settings.gpu_layers, plan.settings.cpu_ffn_layers, plan.changes) == (33, 10, ())
    assert usage_on(plan.memory, HOST).cache == 0
    assert work_of(DENSE.shape, plan.settings, 30000)[HOST].weights == 10 * DENSE.ffn


def test_only_a_short_context_makes_whole_layers_the_faster_to_move():
    def moves_whole_layers(context):
        budgets = [machine(tenths / 10) for tenths in range(26, 42)]
        return [not DENSE.plan(budget, context=context, pin=("context",)).settings.cpu_ffn_layers for budget in budgets]

    assert any(moves_whole_layers(256))  # which of the two comes nearer to filling the card decides too
    assert not any(moves_whole_layers(16384))


@pytest.mark.parametrize("context", [256, 1024, 4096, 16384, 65536, 131072])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_spill_is_never_slower_than_whole_layers_at_the_depth_in_play(size, context):
    budget, named = machine(size), {"context": context, "pin": ("context",)}
    chosen, whole = (DENSE.plan(budget, **named, cpu_ffn_layers=ffn).settings for ffn in (None, 0))
    seconds = [step_seconds(DENSE.shape, budget, settings, context * 3 // 4) for settings in (chosen, whole)]
    assert seconds[0] <= seconds[1]


@pytest.mark.parametrize(("toy", "layers"), [(DENSE, 32), (MOE, 0)])
def test_there_are_only_so_many_feed_forward_layers(toy, layers):
    plan = toy.plan(machine(48), cpu_ffn_layers=999, context=4096)
    assert (plan.settings.cpu_ffn_layers, plan.changes) == (layers, ())


def test_pinned_layers_stay_whole_unless_their_feed_forward_part_is_named_too():
    with pytest.raises(NoFitError, match="unpin gpu_layers"):
        DENSE.plan(machine(4), gpu_layers=-1, pin=("gpu_layers",))
    settings = DENSE.plan(machine(4), gpu_layers=-1, cpu_ffn_layers=1, pin=("gpu_layers",)).settings
    assert settings.gpu_layers == 33 and settings.cpu_ffn_layers > 1


def test_automatic_layers_move_before_a_named_count_of_feed_forward_layers():
    settings = DENSE.plan(machine(5.5), cpu_ffn_layers=0, min_context=65536).settings
    assert settings.gpu_layers < 33 and settings.cpu_ffn_layers == 0


def test_named_layers_that_do_not_fit_whole_are_a_fallback():
    named = {"gpu_layers": -1, "min_context": 32768}
    (loss,) = named_losses(DENSE.plan(machine(5.5), **named), RequestedSettings(**named), 0)
    assert loss.setting == "cpu_ffn_layers"


def test_a_graph_that_cannot_be_split_keeps_its_feed_forward_weights():
    settings = DENSE.plan(machine(16), Ceilings(no_partial_offload=True), cpu_ffn_layers=10).settings
    assert settings.all_on_gpus(33)


def split(plan):
    return dict(zip(plan.settings.devices, plan.settings.layer_split, strict=True))


@pytest.mark.parametrize(
    ("sizes", "gbps", "cards"),
    [
        ((24, 8), (900, 300), ["GPU0"]),
        ((24, 12), (300, 900), ["GPU1"]),
        ((12, 12.1), (), ["GPU0"]),
        ((4, 12), (), ["GPU1"]),
        ((4, 12), (900, 890), ["GPU1"]),
        ((6, 6, 6, 6), (), ["GPU0", "GPU1"]),
        ((6, 6, 6), (900, 300, 500), ["GPU0", "GPU2"]),
    ],
)
def test_the_fewest_and_fastest_cards_hold_the_plan_and_the_idle_ones_are_no_loss(sizes, gbps, cards):
    plan = DENSE.plan(machine(*sizes, gbps=gbps), context=32768)
    assert (list(plan.settings.devices), plan.changes) == (cards, ())
    assert (plan.settings.batch > plan.settings.ubatch) == (len(cards) > 1)


def test_a_slow_card_gets_only_what_the_fast_one_cannot_hold():
    budget = machine(24, 7, gbps=(300, 900))
    plan = DENSE.plan(budget, context=32768, kv_type="f16")
    one_layer = DENSE.layer + 32768 * DENSE.cache_per_token
    assert 0 <= 7 * GiB - usage_on(plan.memory, "GPU1").total < one_layer
    assert (plan.settings.gpu_layers, plan.changes) == (33, ())


def test_spare_context_is_worth_a_second_card_only_if_that_is_about_as_fast():
    alone = DENSE.plan(machine(12)).settings
    slow = machine(12, 12, gbps=(900, 300))
    plan = DENSE.plan(slow)
    assert plan.settings == alone
    assert "--prefer context" in plan.changes[0].reason
    for other in (
        DENSE.plan(machine(12, 12)),
        DENSE.plan(machine(12, 12, gbps=(1008, 936))),
        DENSE.plan(slow, prefer="context"),
        DENSE.plan(slow, min_context=131072),
    ):
        assert len(other.settings.devices) == 2 and other.settings.context >= 100_000


@pytest.mark.parametrize("size", [5, 6, 7, 8, 12, 24])
def test_a_model_that_the_fast_card_holds_is_not_slowed_by_a_second(size):
    both = DENSE.plan(machine(size, 8, gbps=(900, 300)))
    assert both.settings == DENSE.plan(machine(size)).settings
    assert not uses_a_slower_card(both)


def test_a_slower_card_comes_in_before_a_named_setting_goes_or_when_the_context_must_grow():
    for named in ({"context": 65536}, {"min_context": 65536}, {"context": 32768, "kv_type": "f16"}):
        plan = DENSE.plan(machine(6, 12, gbps=(900, 300)), **named)
        assert uses_a_slower_card(plan) and not named_losses(plan, RequestedSettings(**named), 0)


@pytest.mark.parametrize("named", [{"devices": ("GPU0", "GPU1")}, {"tensor_split": (2, 1)}, {"pin": ("devices",)}])
def test_cards_that_are_asked_for_are_all_used(named):
    assert split(DENSE.plan(machine(24, 12, gbps=(900, 300)), context=8192, **named)) == {"GPU0": 22, "GPU1": 11}


def test_a_card_that_failed_is_not_among_the_fewest():
    plan = DENSE.plan(machine(24, 12, 12), Ceilings(dropped_devices=("GPU0",)), context=8192)
    assert plan.settings.devices == ("GPU1",)


def test_a_faster_card_is_worth_a_reload_and_one_more_card_is_not():
    def plan(*sizes, gbps=(900, 300)):
        return DENSE.plan(machine(*sizes, gbps=gbps), context=32768, kv_type="f16")

    assert is_step_up(plan(0, 24), plan(24, 24))
    assert is_step_up(plan(6, 24), plan(24, 24))
    assert not is_step_up(plan(0, 24, gbps=()), plan(24, 24, gbps=()))
    assert not is_step_up(plan(24, 6, gbps=()), plan(6, 6, gbps=()))


def test_the_pipelines_copies_go_before_a_named_setting_and_after_spare_context():
    named = {"context": 131072, "ubatch": 1024, "kv_type": "f16", "speculation": 63}
    assert DENSE.plan(machine(12, 12), **named).changes == ()
    assert [change.setting for change in DENSE.plan(machine(11, 11), **named).changes] == ["pipeline"]
    assert DENSE.plan(machine(8, 8)).settings.pipeline
    assert DENSE.plan(machine(11, 11), **named, pin=("pipeline",)).settings.pipeline


CACHED = {"cpu_moe_layers": 48, "moe_cache": 4 * GiB, "context": 8192, "ubatch": 512}


def test_experts_are_pinned_for_their_cache_if_there_is_ram_for_it():
    plan = MOE.plan(machine(12), **CACHED)
    assert (plan.settings.load_mode, plan.changes) == ("none", ())
    for mapped in (
        MOE.plan(machine(12, ram=8), **CACHED),
        MOE.plan(machine(12), **CACHED | {"moe_cache": 0}),
        MOE.plan(machine(12), **CACHED, load_mode="mmap"),
        MOE.plan(machine(12), **CACHED, no_host=True),
    ):
        assert mapped.settings.load_mode == "mmap"


@pytest.mark.parametrize("cause", [Cause.PINNED_HOST, Cause.OOM_KILLED])
def test_experts_that_could_not_be_pinned_are_mapped_and_nothing_else_is_lost(cause):
    pinned = MOE.plan(machine(12), **CACHED)
    failed = Attempt(
        started=0, outcome="failed", settings=pinned.settings, predicted=pinned.memory, failure=Failure(cause)
    )
    hardware = Hardware((), Host(total=64 * GiB, free=64 * GiB))
    learned = learn(failed, RequestedSettings(**CACHED), MOE.shape, hardware, LearnedLimits())
    assert learned.corrections == LearnedLimits().corrections
    mapped = MOE.plan(machine(12), learned.ceilings, **CACHED)
    assert (mapped.settings.load_mode, mapped.changes) == ("mmap", ())


@pytest.mark.parametrize("size", [6, 8, 16])
def test_a_hybrid_spends_no_context_on_copies_that_only_ngram_drafts_use(size):
    plain = HYBRID.plan(machine(size), speculation=0).settings
    assert HYBRID.plan(machine(size)).settings == plain
    assert HEADED.plan(machine(size), mtp=False).settings == plain
    assert not sacrifices(HYBRID.plan(machine(size + 2)), RequestedSettings())


def test_a_hybrid_keeps_the_copies_where_they_cost_nothing_or_are_asked_for():
    for plan in (
        HYBRID.plan(machine(16), context=32768),
        HYBRID.plan(machine(16), speculation=3),
        HYBRID.plan(machine(16), prefer="speed", context=32768),
        HEADED.plan(machine(16)),
    ):
        assert plan.settings.rollback == 3


def test_context_that_was_traded_for_faster_cards_says_so_on_the_fewest_of_them():
    plan = MOE.plan(machine(31.2, 26.6, 37.6, gbps=[900, 900, 500]), ubatch=8192, parallel=5, strict=True)
    assert plan.settings.devices == ("GPU0",)
    assert ["faster cards" in change.reason for change in plan.changes] == [True]
