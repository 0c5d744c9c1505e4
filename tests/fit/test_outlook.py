"""What the user of a degraded model is told will happen next, and can do."""

import pytest
from msgspec.structs import replace

from fitserve.fit.attempt import Fallback
from fitserve.fit.budget import Corrections
from fitserve.fit.causes import Cause
from fitserve.fit.learned_limits import Ceilings, LearnedLimits
from fitserve.fit.memory import HOST
from fitserve.fit.recovery.outlook import growth_outlook, outlook
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sizes import GiB
from tests.fit.toy import DENSE, machine

WITHHELD = LearnedLimits(corrections=Corrections(withheld={"GPU0": 3 * GiB}))
CEILING = LearnedLimits(ceilings=Ceilings(ubatch=256))


def told(budget, learned=None, cause=None, period=30, **named):
    fallbacks = [Fallback(cause, "ubatch", 512, 256, 0)] if cause else []
    plan = DENSE.plan(budget, **named)
    return outlook(plan, RequestedSettings(**named), DENSE.shape, learned or LearnedLimits(), fallbacks, period)


@pytest.mark.parametrize(
    ("budget", "facts", "happens", "helps"),
    [
        (machine(6), {"context": 131072}, "once more GPU memory is free", "Free some GPU memory"),
        (machine(6), {"context": 131072, "period": None}, "--no-comeback", "Free some GPU memory"),
        (replace(machine(6), capped=("GPU0",)), {"context": 131072}, "while --max-vram", "limit --max-vram"),
        (machine(ram=2), {}, "once more RAM is free", "smaller model"),
        (replace(machine(ram=2), capped=(HOST,)), {}, "while --max-ram", "limit --max-ram"),
        (machine(24, ram=4), {"prompt_cache": 8 * GiB}, "once more RAM is free", "Free some RAM"),
        (machine(80), {"context": 500000}, "more memory would not change", "Correct the setting"),
        (machine(4, 24), {"context": 131072, "tensor_split": (1, 1)}, "the full GPU", "--tensor-split"),
        (machine(6), {"learned": WITHHELD, "cause": Cause.KV_CACHE}, "after 30 s", "holds 3,072 MiB of GPU0"),
        (machine(24), {"learned": CEILING, "cause": Cause.COMPUTE}, "a new try", "Free some memory"),
        (machine(24), {"learned": CEILING, "cause": Cause.GRAPH_REALLOC}, "a new try", "fitserve explain"),
    ],
)
def test_the_outlook_follows_what_holds_the_model_back(budget, facts, happens, helps):
    next_step, remedy = told(budget, **facts)
    assert happens in next_step and helps in remedy


def test_only_a_context_that_can_grow_says_so():
    plan = DENSE.plan(machine(6), context=65536)
    assert growth_outlook(plan) == ()
    (sentence,) = growth_outlook(replace(plan, reachable=65536))
    assert sentence.startswith(f"Past {plan.settings.context:,} tokens the context grows on demand, up to 65,536")
