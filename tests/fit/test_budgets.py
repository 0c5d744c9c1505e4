import pytest

from fitserve.fit.budget import Corrections, Limits, budget_for
from fitserve.fit.memory import Device, Hardware, Host
from fitserve.fit.sharing import Claim, share_out
from fitserve.fit.sizes import GiB, MiB, parse_amount


def budget(free=20 * GiB, held=0, others=None, **limits):
    hardware = Hardware(
        (Device(name="G", total=24 * GiB, free=free, held=held),), Host(total=2 * GiB, free=GiB, own=100 * MiB)
    )
    return budget_for(
        hardware, Limits(**{k: parse_amount(v) for k, v in limits.items()}), Corrections(), others or {}, {}
    )


def test_the_default_margin_is_512_mib_or_a_tenth():
    assert (budget().of("G"), budget().host) == (20 * GiB - 512 * MiB, GiB - 2 * GiB // 10)


def test_limits_count_what_fitserve_already_holds():
    assert budget(max_vram="50%", others={"G": 2 * GiB}).of("G") == 10 * GiB
    assert budget(max_ram="600MiB").host == 500 * MiB


def test_a_refit_adds_back_its_own_memory_and_a_budget_is_never_negative():
    assert budget(free=0, held=4 * GiB, margin="1GiB").of("G") == 3 * GiB
    assert budget(free=MiB).of("G") == 0


@pytest.mark.parametrize(
    ("text", "size"), [("8GiB", 8 * GiB), ("8G", 8 * GiB), ("1.5 gb", 1_500_000_000), ("0", 0), ("25%", 25)]
)
def test_amounts(text, size):
    assert parse_amount(text).of(100) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "150%", "512", "1e9", "9" * 30])
def test_a_bad_amount_is_named(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_amount(text)


def test_models_stay_together_while_their_needs_fit_and_share_the_rest():
    claims = [
        Claim("a", {"G": 6}, {"G": 16}, False),
        Claim("big", {"G": 12}, {"G": 16}, False),
        Claim("b", {"G": 2}, {"G": 2}, False),
    ]
    assert share_out(claims, {"G": 16}) == {"a": {"G": 14}, "b": {"G": 2}}


def test_models_that_must_stay_shrink_alike():
    claims = [Claim(name, {"G": 12}, {"G": 16}, True) for name in "ab"]
    assert share_out(claims, {"G": 16}) == {"a": {"G": 8}, "b": {"G": 8}}


@pytest.mark.parametrize(("free", "usable"), [(0, False), (400 * MiB, False), (GiB, True)])
def test_memory_that_a_neighbour_has_yet_to_give_up_makes_no_room_for_a_context(free, usable):
    card = Device(name="G", total=12 * GiB, free=free, driver=500 * MiB, untouched=True)
    hardware = Hardware((card,), Host(total=8 * GiB, free=8 * GiB))
    found = budget_for(hardware, Limits(), Corrections(), others={"G": 10 * GiB}, promised={"G": -5 * GiB})
    assert bool(found.of("G")) == usable
