"""Which waiting answer goes to the worker next."""

import random
from array import array

import pytest

from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Prompt
from fitserve.supervisor.requests.answer import Answer, Contexts, Request
from fitserve.supervisor.requests.turns import Turns

CONTEXT = 1000


class Queue:
    def __init__(self, slots):
        self.slots, self.turns, self.waiting, self.in_worker = slots, Turns(), [], []

    def add(self, name, *, key="", choices=1, length=1):
        request = Request(key=key, max_tokens=1, stamps={}, most_unread=1)
        self.turns.join(request)
        prompt = Prompt(array("i", [1] * length))
        self.waiting += [
            Answer(name, request, prompt, Sampling(), Contexts(CONTEXT, CONTEXT, CONTEXT), print)
            for _ in range(choices)
        ]
        return self.fill()

    def fill(self):
        """Returns the names of those that went to the worker."""
        sent = []
        while answer := self.turns.take_next(self.waiting, self.in_worker, slots=self.slots, context=CONTEXT):
            self.waiting.remove(answer)
            self.in_worker.append(answer)
            sent.append(answer.id)
        return sent

    def finish_oldest(self):
        self.in_worker.pop(0)
        return self.fill()


def test_single_requests_go_in_order_of_arrival():
    queue = Queue(slots=1)
    sent = [name for new in "abcde" for name in queue.add(new)]
    sent += [name for _ in range(3) for name in queue.finish_oldest()]
    assert sent == list("abcde")


def test_one_request_fills_the_slots_and_no_more():
    queue = Queue(slots=4)
    assert queue.add("many", choices=128) == ["many"] * 4
    assert queue.add("small") == ["small"]


def test_a_key_with_many_requests_does_not_keep_another_key_waiting():
    queue = Queue(slots=2)
    for _ in range(50):
        queue.add("greedy", key="a")
    assert queue.add("modest", key="b") == []
    assert queue.finish_oldest() == ["modest"]


def test_prompts_that_wait_for_room_leave_places_for_short_ones_and_go_in_their_turn():
    queue = Queue(slots=2)
    assert [queue.add(f"long{index}", length=600) for index in range(4)] == [["long0"], ["long1"], ["long2"], []]
    assert queue.add("short") == ["short"]
    queue.add("later")
    assert queue.finish_oldest() == ["long3"]


def test_a_replay_goes_before_answers_that_have_not_begun():
    queue = Queue(slots=1)
    for name in "abcd":
        queue.add(name)
    queue.waiting[-1].interrupted = True
    assert queue.finish_oldest() == ["d"]


@pytest.mark.parametrize("seed", range(20))
def test_nothing_starves_under_a_stream_of_newcomers(seed):
    rng = random.Random(seed)
    queue = Queue(slots=rng.choice([1, 2, 4]))

    def add(name, choices):
        return queue.add(name, key=rng.choice("abc"), choices=choices, length=rng.choice([1, 300, 900]))

    for _ in range(10):
        add("earlier", rng.choice([1, 128]))
    sent = add("watched", 1)
    for _ in range(3 * 12):  # each of three keys gets every third turn, and each of its requests one of those
        sent += add("later", rng.choice([1, 8])) + queue.finish_oldest()
        assert len(queue.in_worker) <= 2 * queue.slots
    assert "watched" in sent
