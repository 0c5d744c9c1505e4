"""Choose which waiting answer goes to the worker next, so that requests and API keys take turns for the slots."""

from collections import Counter
from collections.abc import Collection
from itertools import count

from fitserve.supervisor.requests.answer import Answer, Request

# Each slot has one more answer ready to step in. The rest wait in the front, where choices share their prompt.
IN_WORKER_PER_SLOT = 2


class Turns:
    def __init__(self) -> None:
        self._clock = count(1)
        self._last_turn_of_key = Counter[str]()

    def join(self, request: Request) -> None:
        request.last_turn = next(self._clock)

    def take_next(
        self, waiting: Collection[Answer], in_worker: Collection[Answer], *, slots: int, context: int
    ) -> Answer | None:
        """The answer whose turn it is, which counts as taken. None if the worker should get no more for now."""
        if not waiting or len(in_worker) >= IN_WORKER_PER_SLOT * slots:
            return None
        of_key = Counter(answer.request.key for answer in in_worker)
        of_request = Counter(answer.request for answer in in_worker)
        free_cells, without_room = _room_beside(in_worker, context)

        def may_go(answer: Answer) -> bool:
            # Neither one request's choices nor prompts that wait for room may take all the places.
            has_room = answer.length <= free_cells
            return of_request[answer.request] < slots and (has_room or without_room < slots)

        def rank(answer: Answer) -> tuple[bool, int, int, int, int]:
            """Replays go first. Then the key, and within it the request, that has least or has waited longest."""
            request = answer.request
            key_rank = of_key[request.key], self._last_turn_of_key[request.key]
            return not answer.interrupted, *key_rank, of_request[request], request.last_turn

        chosen = min(filter(may_go, waiting), key=rank, default=None)
        if chosen:
            chosen.request.last_turn = self._last_turn_of_key[chosen.request.key] = next(self._clock)
        return chosen


def _room_beside(answers: Collection[Answer], context: int) -> tuple[int, int]:
    """The KV cells that these answers leave, and how many of them would not fit if none shared a prefix."""
    free_cells, without_room = context, 0
    for answer in answers:
        if answer.length <= free_cells:
            free_cells -= answer.length
        else:
            without_room += 1
    return free_cells, without_room
