"""A prompt that waits for room in the cache lets small ones by, and still gets its turn."""

import pytest

from tests.engine.driver import text


@pytest.fixture
def driver(drivers):
    driver = drivers("tiny-dense")
    driver.load(context=512, parallel=3)
    return driver


def start_long_answer_and_queue_long_prompt(driver):
    """The two cannot share the cache."""
    answer = driver.add(text(1, 200), 60)
    driver.step_until(lambda: answer.rows)
    return answer, driver.add(text(2, 300), 2)


def test_small_requests_take_every_idle_slot_beside_it(driver):
    answer, prompt = start_long_answer_and_queue_long_prompt(driver)
    small = [driver.add(text(seed, 5), 3) for seed in (3, 4)]
    driver.scheduler.step()
    assert list(driver.scheduler.requests.running) == [answer, *small]
    assert driver.scheduler.requests.waiting_for_room == {prompt}
    driver.run()
    driver.check(answer, prompt, *small)


def test_an_endless_stream_of_small_requests_delays_it_by_one_answer_at_most(driver):
    answer = driver.add(text(1, 100), 40)
    driver.step_until(lambda: answer.rows)
    prompt = driver.add(text(2, 490), 2)  # it needs the whole cache
    small, steps_after_answer = [], 0
    while not prompt.rows:
        if len(driver.scheduler.requests.waiting) < 3:
            small.append(driver.add(text(len(small), 5), 10 + len(small) % 3))
        driver.scheduler.step()
        if answer.finish and prompt.cached is None:
            steps_after_answer += 1
        assert steps_after_answer <= 12
    assert sum(sequence.finish == "length" for sequence in small) >= 4, "they did overtake it"


def test_a_request_that_overtook_is_the_first_to_be_preempted_and_keeps_its_place(driver):
    answer, prompt = start_long_answer_and_queue_long_prompt(driver)
    small = driver.add(text(3, 5), 100)
    driver.step_until(lambda: prompt.cached is not None)
    later = driver.add(text(4, 5), 1)
    assert answer.finish and driver.scheduler.requests.preempt_newest()
    assert driver.scheduler.requests.waiting == [small, later]


def test_a_cancelled_prompt_no_longer_waits_for_room(driver):
    _, prompt = start_long_answer_and_queue_long_prompt(driver)
    driver.scheduler.step()
    driver.scheduler.requests.cancel(prompt.request)
    small = driver.add(text(3, 5), 1)
    driver.scheduler.step()
    assert small.finish and not driver.scheduler.requests.waiting_for_room
