"""`fitserve plan` as an answer: its first sentence, several models, named cards and a named split."""

import json

import pytest

from fitserve.fit.planner.speed import Speed
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sizes import GiB
from fitserve.planning.summary import summary
from tests import rig
from tests.cli.support import fitserve
from tests.fit.toy import DENSE, EMBEDDING, MOE, machine

SPEED = Speed(96, 58, 96)


def sentence(toy, budget, speed=SPEED, **named):
    return summary("m", RequestedSettings(**named), toy.plan(budget, **named), toy.shape, speed)


@pytest.mark.parametrize(
    ("toy", "budget", "named", "start", "end"),
    [
        (DENSE, machine(24), {"context": 8192}, "m fits on the GPU, and answers at about 96 ", "up to 8,192 tokens."),
        (DENSE, machine(), {}, "m runs on the CPU", "tokens."),
        (DENSE, machine(0), {}, "m has no room on the GPU", "free the GPU's memory."),
        (DENSE, machine(3), {}, "m does not fit on the GPU alone", " GB)."),
        (DENSE, machine(5.5), {"min_context": 65536}, "m does not fit on the GPU alone", "(-c 8192)."),
        (DENSE, machine(24), {"gpu_layers": 10}, "m runs partly on the GPU", "tokens."),
        (DENSE, machine(2, 8), {"tensor_split": (3, 1)}, "m does not fit on 2 GPUs", "leave out --tensor-split."),
        (DENSE, machine(ram=2), {}, "m does not fit in memory", "take a smaller model or quantization."),
        (EMBEDDING, machine(24), {}, "m fits on the GPU, and takes inputs", "tokens."),
    ],
)
def test_the_first_sentence_says_where_it_runs_and_what_would_help(toy, budget, named, start, end):
    said = sentence(toy, budget, **named)
    assert said.startswith(start) and said.endswith(end), said


def test_the_first_sentence_has_no_disturbed_figure():
    assert "a second" not in sentence(DENSE, machine(24), Speed(0.4, 0.4, 0.4, disturbed=True))


@pytest.mark.parametrize("split", [(0, 1), (1,), (1, 0.001)])
def test_a_split_that_leaves_a_card_out_gives_nothing_up(split):
    plan = DENSE.plan(machine(24, 24), tensor_split=split, context=4096)
    assert (plan.settings.devices, plan.changes) == ((f"GPU{split.index(1)}",), ())


def test_a_card_without_a_share_does_not_prefill_either():
    assert DENSE.plan(machine(4, 24), tensor_split=(1, 0), gpu_layers=0).settings.devices == ("GPU0",)


def test_a_loss_names_the_split_only_if_that_wastes_memory():
    def reasons(*sizes):
        plan = MOE.plan(machine(*sizes), tensor_split=(1, 1), context=32768, cpu_moe_layers=27)
        return [change.reason for change in plan.changes]

    assert reasons(7, 7) and all("--tensor-split" in reason and "GPU0 unused" in reason for reason in reasons(7, 7))
    assert reasons(1.3, 7) and not any("split" in reason for reason in reasons(1.3, 7))


def plan(*words, status=0):
    return fitserve("plan", *words, status=status).stdout


@pytest.mark.slow
def test_two_models_share_a_card_that_holds_both_and_one_waits_on_a_card_that_does_not():
    models = rig.model("llama3-8b"), rig.model("gemma4-12b")
    roomy = json.loads(plan(*models, "--assume-gpu=RTX 3090", "--json"))
    assert roomy["fit_together"] and [model["load"] for model in roomy["models"]] == ["start", "start"]
    on_card = [model["plan"]["memory"][0] for model in roomy["models"]]
    assert 22 * GiB < sum(row[part] for row in on_card for part in ("weights", "cache", "compute", "driver")) < 24 * GiB

    first_line = plan(*models, "--assume-gpu=RTX 3060", "-c=4096").splitlines()[0]
    assert "do not fit in memory together" in first_line and "gemma4-12b loads on demand" in first_line


def test_every_model_of_a_config_is_planned_even_beside_a_bad_one(tmp_path):
    config = tmp_path / "models.toml"
    config.write_text(
        f'[[models]]\nmodel = "{tmp_path}/gone.gguf"\n'
        f'[[models]]\nmodel = "{rig.model("tiny-dense")}"\ncontext = 512\nload = "demand"\n'
    )
    document = json.loads(plan("--config", config, "--json", status=1))
    gone, tiny = document["models"]
    assert not document["fit_together"] and "does not exist" in gone["problem"]
    assert (tiny["load"], tiny["plan"]["settings"]["context"]) == ("demand", 512)


def test_a_mac_is_planned_within_its_own_memory():
    document = json.loads(plan(rig.model("llama3-8b"), "--assume-gpu=M2 16GB", "--json"))
    gpu, host = document["memory"]
    assert gpu["budget"] < 11 * GiB < host["budget"] < 16 * GiB and not gpu["driver"]
    assert document["summary"].startswith("llama3-8b fits on the GPU, and answers at about 20 tokens a second")


def test_a_context_past_the_trained_one_is_not_blamed_on_a_pin():
    report = plan(rig.model("tiny-dense"), "--context=10000000")
    assert "more needs --rope-scaling" in report and "--pin" not in report
