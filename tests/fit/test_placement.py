"""Where the weights go: whole layers or their feed-forward part, on which cards, and how the host holds the rest."""

import pytest

from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import HOST, usage_on
from fitserve.fit.plan import NoFitError
from fitserve.fit.planner.speed import bytes_read
from fitserve.fit.recovery.fallbacks import named_losses
from fitserve.fit.settings import RequestedSettings
from tests.fit.toy import DENSE, MOE, machine


def test_feed_forward_weights_on_the_host_leave_the_cache_on_the_gpu():
    plan = DENSE.plan(machine(16), cpu_ffn_layers=10, context=32768)
    assert (plan.settings.gpu_layers, plan.settings.cpu_ffn_layers, plan.changes) == (33, 10, ())
    assert usage_on(plan.memory, HOST).cache == 0
    assert bytes_read(DENSE.shape, plan.settings, 30000)[HOST] == 10 * DENSE.ffn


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
    assert loss.setting in ("gpu_layers", "cpu_ffn_layers")


def test_a_graph_that_cannot_be_split_keeps_its_feed_forward_weights():
    settings = DENSE.plan(machine(16), Ceilings(no_partial_offload=True), cpu_ffn_layers=10).settings
    assert settings.all_on_gpus(33)
