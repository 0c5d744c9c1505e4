"""One answer on its way. The front holds all its tokens, so any worker can carry it on."""

import asyncio
import time
from array import array
from collections.abc import Callable
from typing import Literal

from fitserve.protocol import messages as m
from fitserve.protocol.errors import ServeError
from fitserve.protocol.file_stamps import Stamps
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.status import RequestStatus
from fitserve.protocol.tokens import Prompt, Token

ROOM_FOR_AN_OPEN_ANSWER = 1024
LONGEST_MEANT_ANSWER = 4096  # agents send far higher limits with every request, whatever the context
ROOM_TO_GO_ON = 64
ROOM_KEPT_BY_CHOICE = 8192  # of an open answer, by a refit that could as well wait for it

Ending = Literal["stop", "length"] | ServeError


def room_for_answer(max_tokens: int | None) -> int:
    """The tokens that a refit should leave for an answer."""
    return max_tokens if max_tokens and max_tokens <= LONGEST_MEANT_ANSWER else ROOM_FOR_AN_OPEN_ANSWER


class Request:
    def __init__(
        self,
        id: str,
        prompt: Prompt,
        sampling: Sampling,
        max_tokens: int | None,
        context: int,
        stamps: Stamps,
        on_change: Callable[["Request"], None],
        most_unread: int,
    ) -> None:
        """`on_change` is called when it ends, and when its reader has caught up.

        With `most_unread` tokens and alternatives waiting for its reader, it gives up its slot.
        """
        self._most_unread = most_unread
        self.id, self.prompt, self.sampling, self._on_change = id, prompt, sampling, on_change
        self.stamps = stamps  # of the files whose tokens these are
        self.max_tokens = min(max_tokens or context, context - len(prompt.ids))
        # A limit that the context held when the request came is still held after a crash.
        self._room = self.max_tokens if self.max_tokens == max_tokens else room_for_answer(max_tokens)
        self.answer = array("i")
        self.mu: float | None = None
        self.cached_tokens = self.prompt_read = 0
        self.queue_seconds: float | None = None
        self.number: int | None = None  # under which the worker knows it, if it does
        self.interrupted = False
        self.crashes = self.crashes_alone = 0  # since it last got further
        self.unread_since: float | None = None
        self._furthest = 0
        self._unread: list[Token] = []
        self._ending: Ending | None = None
        self._news = asyncio.Event()
        self._created = self._first_token = time.monotonic()

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.answer)

    @property
    def ended(self) -> bool:
        return self._ending is not None

    @property
    def parked(self) -> bool:
        return len(self._unread) * (1 + (self.sampling.logprobs or 0)) > self._most_unread

    @property
    def finish(self) -> Literal["stop", "length"] | None:
        return None if self._unread or isinstance(self._ending, ServeError) else self._ending

    @property
    def floors(self) -> tuple[int, int]:
        """The contexts that would let it finish, and at least go on."""
        left = self.max_tokens - len(self.answer)
        return self.length + min(left, self._room), self.length + min(left, ROOM_TO_GO_ON)

    @property
    def needed_context(self) -> int:
        """Below this, a refit by choice could cut it short."""
        left = self.max_tokens - len(self.answer)
        return self.length + min(left, max(self._room, ROOM_KEPT_BY_CHOICE))

    async def read(self) -> list[Token]:
        while not self._unread and self._ending is None:
            self._news.clear()
            await self._news.wait()
        if not self._unread and isinstance(self._ending, ServeError):
            raise self._ending
        was_parked, tokens, self._unread, self.unread_since = self.parked, self._unread, [], None
        if was_parked or self.ended:
            self._on_change(self)
        return tokens

    def close(self) -> None:
        self.abandon(self._ending or "stop")

    def abandon(self, ending: Ending) -> None:
        """End it, and drop what its reader has not taken."""
        self._ending, self._unread, self.unread_since = ending, [], None
        self._news.set()
        self._on_change(self)

    def end(self, ending: Ending) -> None:
        if self._ending is None:
            self._ending = ending
            self._news.set()
            self._on_change(self)

    def advance(self, progress: m.Progress) -> bool:
        """Returns whether it got further than ever, which reading its prompt again after a crash does not."""
        if self.queue_seconds is None:
            self.cached_tokens = progress.cached
            self.queue_seconds = time.monotonic() - self._created
        self.prompt_read = min(progress.read, len(self.prompt.ids))
        if progress.tokens:
            if not self.answer:
                self._first_token = time.monotonic()
            self.answer.extend([token.id for token in progress.tokens])
            self.mu = progress.tokens[-1].mu
            self._unread += progress.tokens
            self.unread_since = self.unread_since or time.monotonic()
            self._news.set()
        further = bool(progress.tokens) or progress.read > self._furthest
        self._furthest = max(self._furthest, progress.read)
        return further

    def status(self, *, running: bool, loaded: bool) -> RequestStatus:
        now = time.monotonic()
        writing = self.answer and self.prompt_read == len(self.prompt.ids)
        return RequestStatus(
            id=self.id,
            state="waiting" if not running else "writing" if writing else "reading",
            prompt_tokens=len(self.prompt.ids),
            prompt_read=self.prompt_read,
            answer_tokens=len(self.answer),
            tokens_per_second=max(0, len(self.answer) - 1) / max(now - self._first_token, 0.05),
            seconds=now - self._created,
            waits_for=None if running else "replay" if self.interrupted else "slot" if loaded else "load",
        )
