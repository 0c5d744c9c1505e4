"""An agent's traffic is read once on every kind of cache, and gives the logits of a cold run."""

import random
from array import array

import numpy as np
import pytest

from fitserve.engine.prefix_cache.prefixes import Checkpoint, PrefixMetadata, Saved, Slot, best_checkpoints
from fitserve.engine.prefix_cache.store import PrefixStore
from fitserve.protocol.tokens import Mark, Place
from tests.engine.driver import chat, text

SYSTEM = text("system", 150)


@pytest.fixture(params=["tiny-sliding", "tiny-recurrent"])
def driver(request, drivers):
    return drivers(request.param)


def converse(driver, turns, system=SYSTEM):
    """The history. Each answer is written back differently from how it was made, as templates do."""
    history = [system]
    for turn in range(turns):
        history.append(text(f"{system[0]} {turn}", 40))
        driver.ask(chat(*history), 4)
    return history


def test_a_new_task_after_a_long_conversation_reuses_the_system_prompt(driver):
    driver.load()
    converse(driver, 14)
    assert sum(driver.decoded) < 1.1 * (150 + 14 * 47)
    task = driver.ask(chat(SYSTEM, text("another", 40)), 2)
    assert task.cached == len(SYSTEM)
    driver.check(task)


def test_going_back_to_an_earlier_turn_starts_from_there(driver):
    driver.load()
    history = converse(driver, 5)
    edited = driver.ask(chat(*history[:3], text("edit", 40)), 2)
    assert edited.cached == 150 + 2 * 40
    driver.check(edited)


@pytest.mark.parametrize("slots", [1, 2])
def test_titles_and_a_subagent_do_not_push_out_the_main_conversation(driver, slots):
    driver.load(parallel=slots)
    converse(driver, 8)
    main = driver.scheduler.cache.slots[0]
    size = driver.model.context.state_size(main.id) + 3 * len(main.checkpoints[-1].state)

    driver.load(parallel=slots, prompt_cache=size)
    history = converse(driver, 8)
    converse(driver, 4, system=text("subagent", 60))
    for title in range(6):
        driver.ask(chat(text("title", 40), text(title, 40)), 2)
    turn = driver.ask(chat(*history, text("result", 40)), 2)
    assert turn.cached >= sum(map(len, history))
    driver.check(turn)


@pytest.mark.parametrize(("end", "most"), [(9000, 2), (9000, 3), (100_000, 3), (100_000, 8)])
def test_thinning_keeps_the_system_prompt_and_the_end_however_many_turns_lie_between(end, most):
    turns = [Mark(length, Place.TURN) for length in range(7200, end, 500)]
    marks = [Mark(7000, Place.OPENING), *turns, Mark(end, Place.END)]
    kept = best_checkpoints([mark.length for mark in marks], marks, most)
    assert (kept[0], kept[-1], len(kept)) == (7000, end, most)


@pytest.mark.parametrize("seed", range(20))
def test_the_store_keeps_its_bound_and_a_refusal_changes_nothing(seed):
    rng, slots = random.Random(seed), [Slot(id=index) for index in range(2)]
    store = PrefixStore(1000, slots, [])

    def held():
        return [(holder, list(holder.checkpoints)) for holder in (*slots, *store.saved)]

    for store.now in range(60):
        before, state, length = held(), np.empty(rng.randrange(1, 700), np.uint8), rng.randrange(32, 500)
        if rng.random() < 0.5:
            new = Checkpoint(length, state)
            added = store.add_checkpoint(slot := rng.choice(slots), new)
            assert added == (new in slot.checkpoints)
        else:
            metadata, shared = PrefixMetadata(was_continued=rng.random() < 0.5), rng.choice(slots).checkpoints[:1]
            new = Saved(
                tokens=array("i", [1] * length), checkpoints=shared, metadata=metadata, last_used=store.now, state=state
            )
            added = store.add_conversation(new)
            assert added == (new in store.saved)
        assert store.used <= 1000 and (added or held() == before)
