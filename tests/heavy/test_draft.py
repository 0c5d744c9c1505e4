from array import array

import pytest

from fitserve.engine.binding.devices import Devices, start_backends
from fitserve.engine.decode import scheduler, speculator
from fitserve.engine.model import Model
from fitserve.fit.settings import Settings
from fitserve.protocol import messages as m
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Prompt, Text
from tests.engine.driver import Clock
from tests.heavy.support import MAY_BUILD_MODELS, MIB, ONE_THREAD, fitserve, plan, planned_bytes
from tests.rig import gpu_environment, model
from tests.rig.server import serve

pytestmark = MAY_BUILD_MODELS

QUESTIONS = ("Name the planets of the solar system in order.", "Write a Python function that reverses a string.")
ANSWER_TOKENS = 40


@pytest.fixture(scope="module")
def main():
    return model("smollm2-360m")


@pytest.fixture(scope="module")
def draft():
    return model("smollm2-135m")


def greedy_answers(*args, folder):
    with serve(*args, "--context=1024", ONE_THREAD, folder=folder) as server:
        (status,) = server.status()["models"]
        answers = [
            server.client.chat.completions.create(
                model=status["id"],
                messages=[{"role": "user", "content": question}],
                temperature=0,
                max_tokens=ANSWER_TOKENS,
            )
            for question in QUESTIONS
        ]
    return status["effective"]["draft"], [answer.choices[0].message.content for answer in answers]


def test_a_draft_changes_no_answer(main, draft, tmp_path):
    drafted, with_draft = greedy_answers(main, "--draft", draft, folder=tmp_path / "with")
    _, without = greedy_answers(main, "--speculation=0", folder=tmp_path / "without")
    assert drafted
    assert "Mercury" in without[0]
    assert with_draft == without


def test_a_draft_saves_steps_of_the_large_model(main, draft, monkeypatch):
    for module in (scheduler, speculator):  # by this machine's own clock, it might not pay
        monkeypatch.setattr(module, "time", Clock)
    start_backends()
    engine = Model(m.ModelFiles(str(main), None, str(draft)), Devices(), threads=1)
    prompt = f"<|im_start|>user\n{QUESTIONS[0]}<|im_end|>\n<|im_start|>assistant\n"
    ids = engine.file.vocabulary.tokenize([Text(prompt, True)])
    order = m.Generate(1, Prompt(array("i", ids)), array("i"), Sampling(temperature=0), ANSWER_TOKENS)

    def tokens_of_each_step(*, draft):
        engine.load(Settings(context=1024, speculation=8, draft=draft))
        Clock.watch(engine.context, [], lambda _: Clock.step)
        engine.scheduler.requests.add(engine.sequence(order))
        steps = []
        while engine.scheduler.busy:
            steps.append([token.id for progress in engine.scheduler.step() for token in progress.tokens])
        engine.unload()
        return steps

    drafted, alone = tokens_of_each_step(draft=True), tokens_of_each_step(draft=False)
    assert [token for step in drafted for token in step] == [token for step in alone for token in step]
    assert len(drafted) < 0.75 * len(alone)


def test_a_draft_is_counted_and_is_the_first_thing_given_up(main, draft, tmp_path):
    card = {"folder": tmp_path, "env": gpu_environment("16303", tmp_path / "gpu", hollow=True)}
    alone, both = plan(main, **card), plan(main, "--draft", draft, **card)
    assert both["settings"] == alone["settings"] | {"draft": True}
    draft_alone = plan(draft, **card)
    assert planned_bytes(both, "SIM0") - planned_bytes(alone, "SIM0") == pytest.approx(
        planned_bytes(draft_alone, "SIM0"), rel=0.02
    )

    short = plan(main, "--draft", draft, f"--max-vram={planned_bytes(both, 'SIM0') // MIB - 1}MiB", **card)
    assert short["settings"] == alone["settings"]
    assert [change["setting"] for change in short["changes"]] == ["draft"]


@pytest.mark.parametrize("command", [("plan",), ("serve", "--port=0")])
def test_a_draft_with_another_vocabulary_is_refused(main, command, tmp_path):
    result = fitserve(*command, main, "--draft", model("llama3-8b"), folder=tmp_path)
    assert result.returncode != 0
    assert "the draft model's vocabulary has 128,256 tokens, not 49,152" in result.stderr
    assert "same family" in result.stderr
    assert "Traceback" not in result.stderr
