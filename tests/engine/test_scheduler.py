"""Batching, reuse and speculation must not change any logit, on every kind of cache."""

import random

import pytest

from fitserve.engine.prefix_cache import slots
from fitserve.fit.sizes import MiB
from tests.engine.driver import EACH_KIND_OF_CACHE, text


@pytest.fixture(params=EACH_KIND_OF_CACHE)
def driver(request, drivers):
    return drivers(request.param)


def test_the_comparison_notices_a_wrong_cache(driver):
    driver.load()
    sequence = driver.ask(text(1, 60), 1)
    sequence.tokens[40:55] = type(sequence.tokens)("i", text(2, 15))
    with pytest.raises(AssertionError):
        driver.check(sequence)


def test_a_next_turn_resumes_after_another_conversation(driver):
    driver.load()
    history = text(1, 120)
    driver.ask(history, 45)
    driver.ask(text(2, 70), 2)
    assert driver.scheduler.cache.cells() < 80, "the idle conversation has moved to the host"
    turn = driver.ask(history[:-4] + text(3, 20), 3)  # templates rewrite the end of the last prompt
    assert turn.cached >= 100
    driver.check(turn)


def test_what_is_quicker_to_compute_than_to_copy_stays_in_its_slot(drivers, monkeypatch):
    monkeypatch.setattr(slots, "SAVED_BYTES_A_SECOND", 1e-3)
    driver = drivers("tiny-sliding")
    driver.load()
    driver.ask(text(1, 120), 2)
    driver.ask(text(2, 70), 2)
    assert not driver.scheduler.cache.store.saved
    turn = driver.ask(text(1, 116) + text(3, 20), 3)
    assert turn.cached >= 100
    driver.check(turn)


@pytest.mark.parametrize("driver", [*EACH_KIND_OF_CACHE, "smollm2-135m"], indirect=True)
def test_requests_that_arrive_together_compute_their_prefix_once(driver):
    driver.load()
    together = [driver.add(text(1, 130) + text(seed, 6), 3) for seed in range(2, 6)]
    driver.run()
    assert sum(driver.decoded) < 130 + 4 * 25
    driver.check(together[0], together[-1])


def test_an_edit_far_back_is_never_served_from_a_stale_window(driver):
    driver.load()
    driver.ask(text(1, 130), 2)
    edited = driver.ask(text(1, 60) + text(2, 10), 2)
    driver.check(edited)


@pytest.mark.parametrize("prompt_cache", [0, 256 * MiB])
def test_when_the_cache_fills_nobody_fails_or_is_cut_short(driver, prompt_cache):
    driver.load(context=256, prompt_cache=prompt_cache)
    crowd = [driver.add(text(seed, 20), 125, seed=seed) for seed in range(3)]
    driver.run()
    assert [len(sequence.tokens) for sequence in crowd] == [145] * 3
    driver.check(crowd[1])


@pytest.mark.parametrize("name", ["tiny-sliding", "tiny-guessable"])
@pytest.mark.parametrize("seed", range(4))
def test_random_traffic(drivers, name, seed):
    rng, driver = random.Random(seed), drivers(name)
    speculation = {"speculation": 8 if name == "tiny-sliding" else 3 * (seed > 0), "mtp": seed > 1}
    driver.load(
        context=512, prompt_cache=[256 * MiB, MiB // 8, 3 * MiB, 256 * MiB][seed], swa_full=seed == 3, **speculation
    )
    known, asked = [text(0, 80)], []
    for _ in range(16):
        base = rng.choice(known)[: rng.choice([50, 80, 200])]
        asked.append(driver.add(base + text(rng.random(), rng.randrange(1, 40)), rng.randrange(1, 40), temperature=0))
        for _ in range(rng.randrange(30)):
            driver.scheduler.step()
        known.append(asked[-1].tokens.tolist())
        if rng.random() < 0.15:
            driver.scheduler.requests.cancel(asked.pop().request)
    driver.run()
    assert seed == 1 or any(sequence.cached for sequence in asked)  # that holds no checkpoint
    driver.check(*asked)


def test_answers_go_on_while_a_long_prompt_is_prefilled(drivers):
    driver = drivers("tiny-sliding")
    driver.load()
    decoding = driver.add(text(1, 5), 100)
    driver.scheduler.step()
    prefilling = driver.add(text(2, 600), 1)
    while not prefilling.finish:
        before = len(decoding.tokens)
        driver.scheduler.step()
        assert len(decoding.tokens) == before + 1
