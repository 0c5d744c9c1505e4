"""What traffic may hold follows the memory at hand, and every plan leaves room for it."""

import random

import pytest
from msgspec.structs import asdict, replace

from fitserve.fit.budget import Traffic, traffic_bounds
from fitserve.fit.memory import HOST, usage_on
from fitserve.fit.sizes import GiB, MiB
from tests.fit.toy import DENSE, Toy, machine

SMALL = Toy(DENSE.shape, layer=MiB)


def with_traffic(ram):
    return replace(machine(ram=ram, limited=True), traffic=Traffic(int(ram * GiB)))


@pytest.mark.parametrize(("gib", "total_mib"), [(0, 184), (1, 468), (3, 793), (8, 1295), (16, 1850), (512, 2570)])
def test_traffic_gets_a_smaller_share_of_a_larger_machine(gib, total_mib):
    assert traffic_bounds(gib * GiB).total // MiB == total_mib


def test_no_bound_falls_as_memory_grows():
    rng = random.Random(0)
    for _ in range(200):
        less, more = (asdict(traffic_bounds(size)) for size in sorted(int(2 ** rng.uniform(20, 40)) for _ in "ab"))
        assert all(less[name] <= more[name] for name in less)


@pytest.mark.parametrize("ram", [1, 1.5, 3, 8, 16])
def test_a_plan_and_the_peak_of_its_traffic_fit_together(ram):
    plan = SMALL.plan(with_traffic(ram))
    held = usage_on(plan.memory, HOST).anonymous + plan.settings.prompt_cache
    assert held + plan.budget.traffic.bounds.total <= ram * GiB


def test_traffic_gets_less_before_a_named_context_does():
    roomy, named = SMALL.plan(with_traffic(3)), SMALL.plan(with_traffic(3), context=18432, kv_type="f16")
    assert roomy.budget.traffic.bounds == traffic_bounds(3 * GiB)
    assert named.settings.context == 18432 and named.budget.traffic.bounds.total < roomy.budget.traffic.bounds.total


def test_what_a_limit_lowered_names_the_limit():
    budget = replace(machine(5, ram=1.2), capped=("GPU0", HOST))
    reasons = {change.setting: change.reason for change in DENSE.plan(budget, context=32768).changes}
    assert len(reasons) > 2 and all("max_vram" in text or "max_ram" in text for text in reasons.values()), reasons
