"""Conversations outlive a reload and a worker, and their logits are those that they would have had without."""

import gc
import os

import numpy as np
import pytest

from fitserve.fit.sizes import MiB
from fitserve.worker.host_memory import HostMemory
from tests.engine.driver import EACH_KIND_OF_CACHE, Driver, chat, text

SYSTEM, TASK, NEXT = text(1, 150), text(2, 60), text(3, 40)
REFITS = [
    {"context": 512, "parallel": 2, "ubatch": 32},
    {"context": 2048, "swa_full": True},
    {"speculation": 3},
    {"repack": False},  # which loads the weights anew
]


@pytest.fixture
def memory():
    memory = HostMemory()
    memory.open()
    yield memory
    memory.drop()


@pytest.fixture
def start_worker(devices, memory):
    def start(name, **settings):
        driver = Driver(name, devices, os.dup(memory.descriptor))
        driver.refit(**settings)
        return driver

    return start


@pytest.mark.parametrize("name", [*EACH_KIND_OF_CACHE, "tiny-guessable"])
def test_a_running_answer_goes_on_through_refits_with_the_same_logits(drivers, name):
    driver = drivers(name)
    driver.load()
    undisturbed = driver.ask(chat(SYSTEM, TASK), 50, temperature=0)

    driver.load()
    sequence, rows = driver.add(chat(SYSTEM, TASK), 50, temperature=0), []
    for settings in REFITS:
        driver.step_until(lambda: len(sequence.rows) >= 8)  # noqa: B023
        rows += sequence.rows
        driver.refit(**settings)
        sequence = driver.replay(sequence)
        driver.scheduler.step()
        assert sequence.cached == sequence.prompt_length
        assert driver.decoded[0] <= 1 + settings.get("speculation", 0)
    driver.run()
    assert sequence.tokens == undisturbed.tokens
    assert np.abs(np.array(rows + sequence.rows) - np.array(undisturbed.rows)).mean() < driver.rounding


@pytest.mark.parametrize("name", EACH_KIND_OF_CACHE)
def test_the_next_worker_has_each_conversation_with_its_checkpoints_and_its_scope(start_worker, name):
    first = start_worker(name)
    first.ask(chat(SYSTEM, TASK), 3)
    first.ask(chat(text(4, 100), TASK), 3, cache_scope="other key")
    first.model.pause()

    second = start_worker(name, context=512)
    assert second.ask(chat(text(4, 100), TASK, NEXT), 3).cached == 0
    other = second.ask(chat(text(4, 100), TASK, NEXT), 3, cache_scope="other key")
    task = second.ask(chat(SYSTEM, NEXT), 3)
    turn = second.ask(chat(SYSTEM, TASK, NEXT), 3)
    assert (other.cached, task.cached, turn.cached) == (160, 150, 210)
    second.check(other, task, turn)


def test_a_crash_keeps_what_was_on_the_host_and_frees_the_rest(start_worker, memory):
    first = start_worker("tiny-recurrent", parallel=1)
    first.ask(chat(SYSTEM, TASK), 3)
    first.ask(chat(text(4, 100), TASK), 3)  # which sends the first to the host
    half_written = first.model.conversations.allocate(MiB)
    half_written[: MiB // 2] = 1
    at_the_crash = memory.size

    second = start_worker("tiny-recurrent")
    assert memory.size < at_the_crash - MiB // 2
    assert second.ask(chat(SYSTEM, TASK, NEXT), 3).cached == 210
    assert second.ask(chat(text(4, 100), TASK, NEXT), 3).cached == 0


def test_the_memory_stays_within_each_loads_prompt_cache(start_worker, memory):
    driver = start_worker("tiny-dense")
    driver.ask(chat(SYSTEM, TASK), 3)
    driver.ask(chat(SYSTEM, TASK, NEXT), 3)
    driver.ask(chat(text(4, 200), TASK), 3)
    driver.refit()
    capacity = memory.size * 2 // 3
    driver.refit(prompt_cache=capacity)
    gc.collect()  # the driver's wrappers form cycles
    assert 0 < memory.size <= capacity
    assert driver.ask(chat(SYSTEM, TASK, NEXT, TASK), 3).cached == 250  # the one that had a second turn
    driver.refit(prompt_cache=0)
    gc.collect()
    assert memory.size == 0


def test_a_conversation_waits_while_the_context_is_too_short_for_it(drivers):
    driver, long = drivers("tiny-dense"), text(5, 700)
    driver.load()
    driver.ask(long, 3)
    driver.refit(context=256)
    assert driver.ask(long[:200], 3).cached == 0
    driver.refit()
    assert driver.ask(long + NEXT, 3).cached == 700


@pytest.mark.parametrize(
    "other", [{"kv_type": "f16"}, {"rope_scaling": "linear", "rope_scale": 2}, {"yarn_orig_ctx": 64}]
)
def test_no_state_passes_to_another_kind_of_cache(drivers, other):
    driver = drivers("tiny-dense")
    driver.load()
    driver.ask(chat(SYSTEM, TASK), 3)
    driver.refit(**other)
    assert driver.ask(chat(SYSTEM, TASK, NEXT), 3).cached == 0


def test_a_request_without_cache_prompt_leaves_nothing(start_worker, memory):
    driver = start_worker("tiny-recurrent")
    sequence = driver.add(chat(SYSTEM, TASK), 50, cache_prompt=False)
    driver.step_until(lambda: sequence.rows)
    driver.refit()
    assert memory.size == 0
