"""Which measurements of speed are stored, taken again, or carried over from an earlier release."""

import asyncio
import hashlib
import json

import pytest
from msgspec.structs import replace

from fitserve.fit.memory import Device, Hardware, Host
from fitserve.fit.planner.throughput import NOMINAL_GPU
from fitserve.fit.sizes import GiB, MiB
from fitserve.planning import speeds as module
from fitserve.planning.spec import Policy
from fitserve.planning.speeds import Speeds
from fitserve.planning.surveyor import WorkerFacts
from fitserve.protocol import messages as m
from tests.api.scripted import model_info
from tests.fit.toy import DENSE, machine

PLAN = DENSE.plan(machine(24), context=4096)
CARD = Device(name="GPU0", description="card", total=24 * GiB, free=24 * GiB)
FACTS = WorkerFacts(
    engine="engine",
    fingerprint="file",
    info=replace(model_info(), shape=DENSE.shape),
    hardware=Hardware((CARD,), Host(total=GiB, free=GiB)),
)
DISTURBED = replace(NOMINAL_GPU, bandwidth=40e9, disturbed=True)


def start(folder, *measurements, tally=None):
    """Prepare once for each measurement, or once without any, and return the predicted speed."""
    left = list(measurements)

    async def measure(_):
        return m.Timed(throughput=left.pop(0))

    async def run():
        speeds = Speeds(Policy(speeds_folder=folder), threads=2)
        for _ in measurements or [None]:
            await speeds.prepare(PLAN, FACTS, measure)
        if tally:
            speeds.note(tally, PLAN.settings, FACTS)
        return speeds.meter(FACTS).of(PLAN.settings)

    return asyncio.run(run())  # which waits for the files


def test_a_disturbed_measurement_is_taken_again_and_a_clean_one_is_kept(tmp_path, monkeypatch):
    assert start(tmp_path, DISTURBED).disturbed and not list(tmp_path.iterdir())
    monkeypatch.setattr(module, "RETRY_SECONDS", 0)
    clean = start(tmp_path, DISTURBED, NOMINAL_GPU)
    assert not clean.disturbed and start(tmp_path) == clean


@pytest.mark.parametrize(("waited", "expected"), [(0.0, 10), (0.9, 104)])
def test_answers_correct_a_prediction_unless_they_waited_for_a_core(tmp_path, monkeypatch, waited, expected):
    monkeypatch.setattr(module, "cpu_wait_seconds", lambda _: waited)
    tally = m.Tally(drafted={}, accepted={}, tokens=10, seconds=1, step_seconds=0.1)
    assert start(tmp_path, NOMINAL_GPU, tally=tally).generation == start(tmp_path).generation == expected


def test_what_answers_taught_an_earlier_release_gives_the_same_speed(tmp_path):
    card = "engine", 2, "card", 24 * GiB
    stored = {(card, (0, 0, 0), 256 * MiB): 400e9, ("file", (card, 400e9)): {"step_factor": 1.5, "head_gain": None}}
    for key, value in stored.items():
        (tmp_path / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.json").write_text(json.dumps(value))
    predicted_then = 1 / 1.5 / (33 * 128 * MiB / 400e9 + 33 * 15e-6)
    assert start(tmp_path, NOMINAL_GPU).generation == pytest.approx(predicted_then, rel=0.01)
