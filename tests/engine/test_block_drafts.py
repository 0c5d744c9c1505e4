"""EAGLE3 and block drafts on the real engine, with made-up weights that predict a model that counts."""

import numpy as np
import pytest

from fitserve.engine.speculative.block import follow_selector
from fitserve.engine.speculative.draft_model import DraftRequest
from tests import rig
from tests.engine.driver import Clock, Driver, chat, text
from tests.engine.models import path_of
from tests.rig.drafts import BLOCK, KINDS, write_draft

GREEDY = {"temperature": 0}
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def drafted(devices):
    """Gives the driver of a model with a draft."""
    opened = []

    def driver_of(kind, name="tiny-counting", draft=None):
        opened.append(Driver(name, devices, head=draft or path_of(f"{kind}-{name}")))
        return opened[-1]

    yield driver_of
    for driver in opened:
        driver.model.unload()


def count(first, length):
    return [token % 256 for token in range(first, first + length)]


def share_accepted(driver, kind):
    tally = driver.scheduler.speculator.take_tally()
    return tally.accepted[kind] / tally.drafted[kind]


def let_it_pay(driver):
    """On a CPU a head prefills prompts only once it has been seen to pay."""
    driver.ask(count(200, 10), 40, **GREEDY)


@each_kind
@pytest.mark.parametrize("name", ["tiny-counting", "tiny-counting-hybrid"])
def test_the_answers_are_the_very_same_in_fewer_steps(drafted, kind, name):
    driver = drafted(kind, name)
    assert (driver.model.shape.head_kind, driver.model.shape.head_problem) == (kind, "")

    def answers():
        system = text(1, 100)
        first = driver.ask([*system, *count(20, 10)], 60, **GREEDY)
        crowd = [driver.add([*system, *count(40 * n, 10 * n)], 40, seed=n, temperature=n - 1) for n in (1, 2, 3)]
        driver.run()
        return [first, *crowd], len(driver.decoded)

    driver.load()
    plain, plain_steps = answers()
    driver.load(speculation=3 if driver.model.shape.recurrent else 32, mtp=True)
    sequences, steps = answers()
    for with_draft, without in zip(sequences, plain, strict=True):
        assert with_draft.tokens == without.tokens
        assert np.abs(np.array(with_draft.rows) - without.rows).max() < 0.01
    assert 0.2 < share_accepted(driver, kind) < 1 and steps < 0.8 * plain_steps


@each_kind
def test_it_drafts_what_it_would_had_it_prefilled_every_token_at_once(drafted, kind):
    """So its cache follows rejected drafts, a crowd and a next turn in the same slot."""
    driver = drafted(kind)

    def draft_after(prompt, tokens):
        sequence = driver.add(prompt, tokens + 20, **GREEDY)
        driver.add(text(5, 70), 30, **GREEDY)
        driver.step_until(lambda: len(sequence.tokens) >= len(prompt) + tokens)
        slot, head = driver.scheduler.requests.running[sequence], driver.scheduler.speculator.head
        [draft] = head.draft([DraftRequest(slot.id, sequence.tokens, len(slot.tokens))], 4)
        return sequence.tokens.tolist(), draft, head.context.state_size(slot.id)

    driver.load(speculation=32, mtp=True)
    let_it_pay(driver)
    first = driver.ask(text(1, 100), 30, **GREEDY)
    tokens, *followed = draft_after(first.tokens.tolist() + text(2, 50), 40)
    driver.load(speculation=32, mtp=True)
    let_it_pay(driver)
    assert list(draft_after(tokens[:-1], 1)) == [tokens, *followed]


@each_kind
def test_after_cached_tokens_that_it_never_saw_it_soon_drafts_well_again(drafted, kind):
    driver = drafted(kind)
    driver.load(speculation=32, mtp=True, parallel=1)
    let_it_pay(driver)
    first = driver.ask(chat(text(1, 150), text(2, 20)), 5, **GREEDY)
    driver.ask(text(3, 300), 5, **GREEDY)  # which moves the first to the host
    driver.scheduler.speculator.take_tally()
    restored = driver.ask(first.tokens.tolist(), 80, **GREEDY)
    assert restored.cached > 150 and share_accepted(driver, kind) > 0.2

    running = driver.add(restored.tokens.tolist(), 80, **GREEDY)
    driver.step_until(lambda: len(running.rows) > 10)
    driver.refit(speculation=32, mtp=True, context=2048)
    carried_on = driver.replay(running)
    driver.run()
    assert sum(driver.decoded[:2]) < 10 and share_accepted(driver, kind) > 0.2
    driver.check(restored, carried_on)


@each_kind
def test_a_full_cache_of_its_own_and_the_end_of_the_context_stop_no_answer(drafted, kind):
    driver = drafted(kind)
    driver.load(speculation=32, mtp=True, context=256)
    let_it_pay(driver)
    crowd = [driver.add(text(seed, 100), 60, **GREEDY) for seed in range(4)]
    last = driver.add(text(9, 200), 56, **GREEDY)
    driver.run()
    driver.check(*crowd, last)


def test_a_block_costs_one_pass_so_it_is_long_where_a_chain_would_be_short(drafted, monkeypatch):
    monkeypatch.setattr(Clock, "head", 0.3)

    def longest_step(kind):
        driver = drafted(kind)
        driver.load(speculation=32, mtp=True)
        driver.ask(count(20, 10), 150, **GREEDY)
        return max(driver.decoded[-15:])

    assert longest_step("eagle3") < longest_step("dflash") == BLOCK < longest_step("dspark")


@each_kind
def test_drafts_that_do_not_pay_cost_next_to_nothing(drafted, kind, monkeypatch):
    monkeypatch.setattr(Clock, "token", 2.0)
    monkeypatch.setattr(Clock, "head", 1.0)
    driver = drafted(kind)
    driver.load(speculation=32, mtp=True)
    started = Clock.now
    driver.ask([20], 900, temperature=30, top_k=0, min_p=0, top_p=1)
    assert Clock.now - started < 1.05 * 900 * (Clock.step + Clock.token)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("dspark", {"sample_from_anchor": False}),
        ("dflash", {"attention.causal": True}),
        ("dflash", {"attention.sliding_window": 16, "attention.sliding_window_pattern": [True]}),
        ("eagle3", {"target_layers": [1, 2, 4]}),  # the last is the model's output
    ],
)
def test_other_ways_in_which_drafts_are_trained(drafted, tmp_path, kind, keys):
    write_draft(tmp_path / "draft.gguf", rig.engine_source(), kind, "tiny-counting-hybrid", **keys)
    driver = drafted(kind, "tiny-counting-hybrid", tmp_path / "draft.gguf")
    driver.load(speculation=3, mtp=True)
    sequence = driver.ask(text(1, 300), 80, **GREEDY)
    assert share_accepted(driver, kind) > 0.2
    driver.check(sequence)


@pytest.mark.parametrize(
    ("kind", "keys", "words"),
    [
        ("dflash", {"target_layers": [1, 2, 5]}, "no head for this model"),
        ("eagle3", {"target_layers": [-1, 2, 3]}, "no head for this model"),
        ("dspark", {"embedding_length": 128, "attention.head_count": 2, "attention.head_count_kv": 2}, "no head for"),
        ("dflash", {"block_size": 1}, "no room for a draft token"),
    ],
)
def test_a_draft_that_does_not_fit_the_model_says_so(drafted, tmp_path, kind, keys, words):
    write_draft(tmp_path / "draft.gguf", rig.engine_source(), kind, "tiny-counting", **keys)
    assert words in drafted(kind, draft=tmp_path / "draft.gguf").model.shape.head_problem


def test_the_selector_scores_a_candidate_by_the_one_before_and_stops_at_garbage():
    lattice = [[10, 11, 0, 1, 9, 0], [20, 21, 0, 9, 1, 0], [30, 31, 0, 1, 9, 0], [np.nan, 41, 0, 1, 1, 0]]
    assert follow_selector(np.array(lattice, np.float32), candidates=2, vocab_size=256) == [11, 20, 31]
