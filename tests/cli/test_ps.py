"""What `fitserve ps` makes of a status."""

import json

import pytest
from msgspec.structs import replace

from fitserve.fit.attempt import Attempt, Change
from fitserve.fit.budget import Limits
from fitserve.fit.memory import Usage
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import Amount, GiB, MiB
from fitserve.protocol.status import Happening
from tests.api.scripted import ScriptedModels, device_status, model_status, serving

SETTINGS = Settings(context=4096, gpu_layers=33, kv_type="q8_0")
HELD = Usage("GPU0", weights=4 * GiB, cache=GiB, compute=GiB, driver=512 * MiB)
CARD = device_status(name="GPU0", description="", total=16 * GiB, free=8704 * MiB, other_programs=GiB, budget=8 * GiB)
LOADED = {
    "effective": SETTINGS,
    "attempts": (Attempt(started=0, outcome="loaded", settings=SETTINGS, predicted=(), actual=(HELD,)),),
    "changes": (Change("context", 65536, 4096, "to keep the whole model on the GPU"),),
    "devices": (CARD,),
}


@pytest.fixture(scope="module")
def models():
    with serving(scripted := ScriptedModels()) as scripted.url:
        yield scripted


@pytest.fixture
def ps(run, models):
    def show(*flags, name="llama", **fields):
        models.statuses = [model_status(name, **LOADED | fields)]
        return run("ps", f"--url={models.url}", *flags)

    models.reset()
    return show


def squeezed(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_ready_model_shows_its_settings_memory_and_losses(ps, models):
    models.limits = Limits(max_vram=Amount(bytes=8 * GiB))
    lines = squeezed(ps(degraded=True, requests_running=2, warnings=("attention is slow",), outlook=("It waits.",)))
    assert lines[:3] == [f"{models.url}: serving, with max_vram 8GiB", "", "llama: ready, degraded, 2 running"]
    assert lines[3].startswith("context 4,096, ubatch 512, gpu_layers 33, kv_type q8_0")
    assert lines[5].startswith("GPU0 8,192 MiB 4,096 MiB 1,024 MiB 1,024 MiB [###")
    assert lines[6:] == [
        "GPU0 also gives 512 MiB to the driver's context.",
        "Given up",
        "context 65,536 -> 4,096: to keep the whole model on the GPU",
        "Warnings",
        "attention is slow",
        "Next",
        "It waits.",
        "",
        "device total fitserve other programs free",
        "GPU0 16,384 MiB 6,656 MiB 1,024 MiB 8,704 MiB",
    ]


@pytest.mark.parametrize(("age", "words"), [(1, ""), (40, " read 40 s ago"), (600, " read 10 min ago")])
def test_unusable_memory_and_an_old_reading_say_so(ps, age, words):
    card = replace(CARD, free=704 * MiB, unusable=8000 * MiB, reading_age=age)
    assert squeezed(ps(devices=(card,)))[-2:] == [
        "device total fitserve other programs unusable free",
        f"GPU0 16,384 MiB 6,656 MiB 1,024 MiB 8,000 MiB 704 MiB{words}",
    ]


@pytest.mark.parametrize(
    ("state", "details"),
    [("unloaded", ["evicted for b"]), ("failed", ["no room"]), ("loading", []), ("recovering", []), ("refitting", [])],
)
def test_a_model_that_is_not_ready_does_not_show_what_it_once_held(ps, state, details):
    shown = ps(state=state, error="no room", happenings=(Happening(0, "evicted", "evicted for b"),))
    assert squeezed(shown.split("\n\n")[1]) == [f"llama: {state}", *details]


def test_a_refit_says_why(ps):
    shown = ps(state="refitting", happenings=(Happening(0, "limit", "to stay within max_vram"),))
    assert squeezed(shown.split("\n\n")[1]) == ["llama: refitting", "to stay within max_vram"]


def test_a_model_that_is_unloading_still_holds_its_memory(ps):
    assert ps(state="unloading", degraded=True) == ps(degraded=True).replace("ready", "unloading")


def test_a_devices_figures_add_up_after_rounding(ps):
    card = replace(CARD, free=8 * GiB + 1, other_programs=GiB + 1)
    assert squeezed(ps(devices=(card,)))[-1] == "GPU0 16,384 MiB 7,168 MiB 1,024 MiB 8,192 MiB"


def test_a_setting_of_a_newer_server_is_shown_by_name(ps):
    assert "novelty: to fit" in ps(changes=(Change("novelty", 2, 1, "to fit"),))


@pytest.mark.parametrize("state", ["ready", "failed", "unloaded"])
def test_no_name_or_reason_reaches_the_terminal_as_a_code(ps, state):
    text = "a\x1b]0;title\x07\x9b2J\x7f"
    attempt = replace(LOADED["attempts"][0], actual=(replace(HELD, device=text, scratch=1),))
    fields = {"name": text, "state": state, "error": text, "warnings": (text,), "attempts": (attempt,)}
    fields |= {"changes": (Change("kv_type", text, text, text),), "devices": (replace(CARD, name=text),)}
    fields |= {"happenings": (Happening(0, "unloaded", text),), "effective": replace(SETTINGS, kv_type=text)}
    as_text, as_json = ps(**fields), ps("--json", **fields)
    assert (as_text + as_json).replace("\n", "").isprintable()
    assert r"a\x1b]0;title" in as_text and json.loads(as_json)["models"][0]["id"] == text
