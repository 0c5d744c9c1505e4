"""Speculative decoding changes no answer, and is used only where the clock says that it pays."""

from array import array

import pytest

from fitserve.engine.speculative.draft_model import DraftRequest
from fitserve.engine.speculative.ngram import NgramDrafter
from fitserve.protocol.tokens import Text
from tests.engine.driver import Clock, chat, text

GREEDY = {"temperature": 0}
REPETITIVE = {"top_k": 2, "logit_bias": {30: 20, 31: 19}}


@pytest.fixture
def cpu(monkeypatch):
    monkeypatch.setattr(Clock, "token", 2.0)


def share_accepted(driver, source):
    tally = driver.scheduler.speculator.take_tally()
    return tally.accepted[source] / tally.drafted[source]


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0, "logit_bias": {30: 2}}, *({"seed": n, **REPETITIVE} for n in (0, 1))]
)
@pytest.mark.parametrize("name", ["tiny-sliding", "tiny-recurrent"])
def test_ngrams_and_replay_give_the_very_same_answer(drivers, name, sampling):
    driver = drivers(name)
    driver.load()
    plain = driver.ask(text(1, 50), 120, **sampling)
    driver.load(speculation=8)
    drafted = driver.ask(text(1, 50), 120, **sampling)
    assert sampling.get("temperature") == 0 or share_accepted(driver, "ngram") > 0
    replayed = driver.ask(text(1, 50), 120, answer=plain.tokens[50:90], **sampling)
    assert plain.tokens == drafted.tokens == replayed.tokens
    assert driver.scheduler.speculator.enabled, "every rejected draft could be taken back"


@pytest.mark.parametrize(
    ("name", "least_accepted"), [("tiny-guessable", 0.4), ("tiny-headless", 0.4), ("tiny-sliding", 0)]
)
def test_a_head_in_the_model_or_beside_it_gives_the_very_same_answers(drivers, name, least_accepted):
    driver = drivers(name)

    def answers():
        first = driver.ask(chat(text(1, 100), text(2, 40)), 40, **GREEDY)
        crowd = [driver.add(chat(text(1, 100), text(seed, 10 * seed)), 30, **GREEDY) for seed in (3, 4, 5)]
        replayed = driver.ask(chat(text(1, 100), text(2, 40)), 40, answer=first.tokens[-40:-20], **GREEDY)
        assert all(sequence.cached >= 100 for sequence in crowd) and replayed.tokens == first.tokens
        return [sequence.tokens for sequence in (first, *crowd)]

    driver.load()
    plain = answers()
    driver.load(speculation=3, mtp=True)
    assert answers() == plain
    assert least_accepted <= share_accepted(driver, "mtp") < 1 and driver.scheduler.speculator.enabled


def test_the_head_drafts_what_it_would_had_it_prefilled_every_token_at_once(drivers):
    """So its cache follows rejected drafts, backlogs and a next turn in the same slot."""
    driver = drivers("tiny-guessable")

    def heads_logits_after(prompt, count):
        sequence, head = driver.add(prompt, count, **GREEDY), driver.scheduler.speculator.head
        while len(sequence.tokens) < len(prompt) + count - 20:
            driver.scheduler.step()
        head.draft(
            [DraftRequest(driver.scheduler.requests.running[sequence].id, sequence.tokens, len(sequence.tokens) - 1)], 2
        )
        return sequence.tokens.tolist(), head.context.logits(0).copy()

    driver.load(speculation=3, mtp=True)
    driver.ask(text(9, 5), 20, **GREEDY)  # on a CPU it prefills prompts only once it has been seen to pay
    first = driver.ask(text(1, 100), 30, **GREEDY)
    tokens, followed = heads_logits_after(first.tokens.tolist() + text(2, 50), 60)
    driver.load(speculation=3, mtp=True)
    driver.ask(text(9, 5), 20, **GREEDY)  # on a CPU it prefills prompts only once it has been seen to pay
    assert abs(heads_logits_after(tokens[:-1], 21)[1] - followed).max() < 1e-2


def test_several_answers_draft_together_in_fewer_steps(drivers):
    driver = drivers("tiny-guessable")
    driver.load(speculation=3, mtp=True)
    crowd = [driver.add(text(seed, 10), 100, **GREEDY) for seed in range(4)]
    driver.run()
    assert len(driver.decoded) < 75 and max(driver.decoded[2:]) > 8
    driver.check(*crowd)


def test_a_head_that_does_not_pay_rests_from_prompts_too_and_returns_when_it_does(drivers, monkeypatch):
    driver = drivers("tiny-guessable")
    driver.load(speculation=3, mtp=True, context=2048)
    varied = {"temperature": 0.3, "repeat_penalty": 1.5}

    def heads_work(seed, tokens):
        driver.ask(text(seed, 10), tokens, **varied)
        driver.head_decoded.clear()
        driver.ask(text(-seed, 200), 1)
        return sum(driver.head_decoded)

    assert heads_work(1, 50) > 150
    monkeypatch.setattr(Clock, "token", 2.0)
    assert heads_work(2, 100) == 0
    monkeypatch.setattr(Clock, "token", 0.0)
    assert heads_work(3, 600) > 150


def test_drafts_that_are_right_and_still_do_not_pay_cost_next_to_nothing(drivers, cpu, monkeypatch):
    monkeypatch.setattr(Clock, "head", 1.0)
    driver, started = drivers("tiny-guessable"), Clock.now
    driver.load(speculation=3, mtp=True)
    driver.ask(text(1, 1), 600, temperature=0.3, repeat_penalty=1.5)
    assert Clock.now - started < 1.03 * 600 * (Clock.step + Clock.token)


def test_ngrams_that_are_mostly_wrong_stop(drivers, cpu):
    driver = drivers("tiny-sliding")
    driver.load(speculation=16)
    started = Clock.now
    driver.ask(text(1, 1), 600, top_k=0, min_p=0, top_p=1, temperature=2, logit_bias=dict.fromkeys(range(30, 34), 60))
    assert Clock.now - started < 1.04 * 600 * (Clock.step + Clock.token)


def test_copying_takes_few_steps_even_under_a_grammar(drivers):
    real, line = drivers("smollm2-135m"), "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu\n"
    real.load(speculation=16)
    prompt = real.model.file.vocabulary.tokenize([Text(line * 3, True)])
    sequence = real.ask(prompt, 40, temperature=0, grammar=r"start: /[a-z \n]+/")
    assert b"".join(map(real.model.file.vocabulary.piece, sequence.tokens)).startswith((line * 4).encode())
    assert len(real.decoded) < 10


def test_a_copy_that_has_gone_well_is_trusted_when_its_match_grows():
    source, drafter = text(1, 200), NgramDrafter()
    draft, first_chance = drafter.propose(array("i", source + source[:5]), 63)
    assert draft == source[5:15]
    _, untried_chance = NgramDrafter().propose(array("i", source + source[:40]), 63)
    drafter.propose(array("i", source + source[:20]), 63)
    _, chance = drafter.propose(array("i", source + source[:40]), 63)
    assert first_chance < untried_chance < chance
