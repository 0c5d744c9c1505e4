import pytest

from fitserve.fit.planner.quantization import Candidate, best
from fitserve.fit.settings import RequestedSettings

SIZES = {"IQ1_S": 15, "Q2_K": 25, "Q4_K_M": 45, "Q8_0": 80, "BF16": 150, "F32": 300}


def chosen(contexts, requested=None, trained=131072, in_memory=300):
    """`contexts` has those that stay on the GPUs."""
    candidates = [
        Candidate(name, size, name == "Q4_K_M", contexts.get(name, 65536), trained, name in contexts, size > in_memory)
        for name, size in SIZES.items()
    ]
    return best(candidates, requested or RequestedSettings())[0].name


TIGHT = {"IQ1_S": 70000, "Q2_K": 65536, "Q4_K_M": 32768, "Q8_0": 8192}


@pytest.mark.parametrize(
    ("contexts", "options", "name"),
    [
        (dict.fromkeys(SIZES, 131072), {}, "BF16"),
        (TIGHT, {}, "Q4_K_M"),
        (TIGHT, {"trained": 8192}, "Q8_0"),
        (TIGHT, {"requested": RequestedSettings(context=4096)}, "Q8_0"),
        (TIGHT, {"requested": RequestedSettings(context=65536)}, "Q2_K"),
        (TIGHT, {"requested": RequestedSettings(soft_min_context=65536)}, "Q2_K"),
        ({"IQ1_S": 40000, "Q2_K": 9000}, {}, "Q2_K"),
        ({"IQ1_S": 40000, "Q2_K": 4096}, {}, "Q4_K_M"),
        ({}, {}, "Q4_K_M"),
        ({}, {"in_memory": 30}, "Q2_K"),
        ({}, {"in_memory": 20}, "IQ1_S"),
        ({}, {"in_memory": 0}, "IQ1_S"),
    ],
)
def test_the_rule(contexts, options, name):
    assert chosen(contexts, **options) == name
