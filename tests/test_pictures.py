"""The manual's pictures say what its tables and the planner say. `python -m benchmarks.charts` redraws the charts."""

from xml.etree import ElementTree

import pytest

from benchmarks.charts import DOCS, drawn
from fitserve.fit.ladder import Ladder, Strategy
from fitserve.fit.settings import RequestedSettings
from tests.fit.toy import DENSE, MOE, machine

PERFORMANCE = (DOCS / "performance.md").read_text()


def saved(name):
    return (DOCS / "pictures" / f"{name}.svg").read_text()


def words(svg):
    """The labels, and the description with every figure. Unlike the shapes, they do not depend on fonts."""
    root = ElementTree.fromstring(svg)
    return [element.text for tag in ("description", "text") for element in root.iterfind(f".//{{*}}{tag}")]


@pytest.mark.parametrize("name", ["speed", "stages", pytest.param("memory", marks=pytest.mark.slow)])
def test_a_chart_has_the_figures_of_its_source(name):
    assert words(saved(name)) == words(drawn(name, PERFORMANCE)), f"run: python -m benchmarks.charts {name}"


def test_speed_is_drawn_as_a_multiple_of_llama_servers():
    page = (
        "| Workload | fitserve | llama-server | Tuned |\n| --- | --- | --- | --- |\n| `copy` | 0.4 s | 1.0 s | 0.8 s |"
    )
    description, *labels = words(drawn("speed", page))
    assert description == "Workload: copy; fitserve: 0.4 s; llama-server: 1.0 s; Tuned: 0.8 s"
    assert {"copy", "2.50", "1.25"} <= set(labels)


def ladder(toy):
    return Ladder(RequestedSettings(), toy.shape, Strategy.BALANCED, toy.plan(machine(80)).settings)


def steps_of(stage):
    if stage != "ways_to_spill":
        return getattr(ladder(DENSE), stage)()
    experts_first, *_ = ladder(MOE).ways_to_spill(partly=True)[0]
    return [experts_first, *ladder(DENSE).ways_to_spill(partly=True)[-1]]


@pytest.mark.parametrize("stage", ["to_keep_in_place", "ways_to_spill", "when_host_is_short"])
def test_settings_are_pictured_in_the_order_in_which_they_are_given_up(stage):
    labels = ElementTree.fromstring(saved("giving-up")).iterfind(f".//*[@id='{stage}']/*[@data-steps]")
    pictured = [step for label in labels for step in label.get("data-steps").split()]
    steps = steps_of(stage)
    remaining = iter(steps)
    for name in pictured:
        assert any(name in (step.setting, f"{step.setting}={step.value}") for step in remaining), f"{name} is misplaced"
    left_out = {step.setting for step in steps} - {name.partition("=")[0] for name in pictured}
    assert left_out <= {"moe_cache"}  # which the first stage shows
