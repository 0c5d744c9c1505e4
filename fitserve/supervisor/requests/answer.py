"""One answer on its way. The front holds all its tokens, so any worker can carry it on."""

import asyncio
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fitserve.protocol import messages as m
from fitserve.protocol.errors import ServeError
from fitserve.protocol.file_stamps import Stamps
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.status import Awaited, RequestStatus, Stage, StageStart
from fitserve.protocol.tokens import Prompt, Token

ROOM_FOR_AN_OPEN_ANSWER = 1024
LONGEST_MEANT_ANSWER = 4096  # agents send far higher limits with every request, whatever the context
ROOM_TO_GO_ON = 64
ROOM_KEPT_BY_CHOICE = 8192  # of an open answer, by a refit that could as well wait for it

Ending = Literal["stop", "length"] | ServeError


def _room_for_answer(max_tokens: int | None) -> int:
    """The tokens that a refit should leave for an answer."""
    return max_tokens if max_tokens and max_tokens <= LONGEST_MEANT_ANSWER else ROOM_FOR_AN_OPEN_ANSWER


@dataclass(eq=False, kw_only=True)
class Request:
    """What the choices of one HTTP request have in common."""

    key: str  # tells the API keys apart
    max_tokens: int | None
    stamps: Stamps  # of the files whose tokens its prompts are
    most_unread: int  # with more tokens and alternatives than this waiting for its reader, an answer gives up its slot
    last_turn: int = 0


class Contexts(NamedTuple):
    """A model's context when a request comes."""

    allocated: int
    promised: int  # `max_model_len`
    longest: int  # that a refit may be asked for


class Answer:
    def __init__(
        self,
        id: str,
        request: Request,
        prompt: Prompt,
        sampling: Sampling,
        contexts: Contexts,
        on_change: Callable[["Answer"], None],
    ) -> None:
        """`on_change` is called when it ends, and when its reader has caught up."""
        self.id = id
        self.request = request
        self.prompt = prompt
        self.sampling = sampling
        promised_room = contexts.promised - len(prompt.ids)
        # An answer without a limit may never end, so it must not grow the context far beyond the promise.
        wanted = request.max_tokens or max(promised_room, ROOM_FOR_AN_OPEN_ANSWER)
        self.max_tokens = min(wanted, contexts.longest - len(prompt.ids))
        self.promised_tokens = min(self.max_tokens, promised_room)  # to end before these is an error
        self.tries_to_grow = 0  # since it last got further
        # A limit that the context held when the request came is still held after a crash.
        is_held = request.max_tokens and request.max_tokens <= contexts.allocated - len(prompt.ids)
        self._room = self.max_tokens if is_held else _room_for_answer(request.max_tokens)

        self.ids = array("i")  # generated so far
        self.scored = 0  # of the prompt's tokens, if their logprobs are wanted
        self.mu: float | None = None  # Mirostat's state
        self.cached_tokens = self.prompt_read = 0
        self.furthest = 0  # the most of its tokens that any worker has computed
        self.queue_seconds: float | None = None
        self.number: int | None = None  # under which the worker knows it, if it does
        self.interrupted = False  # by a crash or a refit, and not carried on yet
        self.crashes = self.crashes_alone = 0  # since it last got further
        self.unread_since: float | None = None

        self._on_change = on_change
        self._unread: list[Token] = []
        self._ending: Ending | None = None
        self._news = asyncio.Event()
        self._created_at = self._first_token_at = time.monotonic()
        self.timeline = [StageStart("queue", self._created_at)]

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.ids)

    @property
    def ended(self) -> bool:
        return self._ending is not None

    @property
    def parked(self) -> bool:
        """Whether its reader is too far behind for it to hold a slot."""
        return len(self._unread) * (1 + (self.sampling.logprobs or 0)) > self.request.most_unread

    @property
    def finish(self) -> Literal["stop", "length"] | None:
        return None if self._unread or isinstance(self._ending, ServeError) else self._ending

    @property
    def required_contexts(self) -> tuple[int, int]:
        """The context that would let it finish, and the one that would at least let it go on."""
        return self._context_with(self._room), self._context_with(ROOM_TO_GO_ON)

    @property
    def needed_context(self) -> int:
        """Below this, a refit by choice could cut it short."""
        return self._context_with(max(self._room, ROOM_KEPT_BY_CHOICE))

    async def read(self) -> list[Token]:
        while not self._unread and self._ending is None:
            self._news.clear()
            await self._news.wait()
        if not self._unread and isinstance(self._ending, ServeError):
            raise self._ending
        was_parked = self.parked
        tokens, self._unread = self._unread, []
        self.unread_since = None
        if was_parked or self.ended:
            self._on_change(self)
        return tokens

    def close(self) -> None:
        self.abandon(self._ending or "stop")

    def abandon(self, ending: Ending) -> None:
        """End it, and drop what its reader has not taken."""
        self._ending = ending
        self.enter("ended")
        self._unread = []
        self.unread_since = None
        self._news.set()
        self._on_change(self)

    def end(self, ending: Ending) -> None:
        if self._ending is None:
            self._ending = ending
            self.enter("ended")
            self._news.set()
            self._on_change(self)

    def enter(self, stage: Stage, at: float = 0.0) -> None:
        """Note that a stage begins, now or at that time."""
        last = self.timeline[-1]
        if last.stage not in (stage, "ended"):
            self.timeline.append(StageStart(stage, max(last.at, at or time.monotonic())))

    def interrupt(self) -> None:
        self.interrupted = True
        self.enter("replay")

    def advance(self, progress: m.Progress) -> bool:
        """Take the worker's report. Returns whether it got further than ever, which a repeated prefill does not."""
        if self.timeline[-1].stage in ("queue", "replay"):
            self.enter("prefill", progress.admitted_at)
        if self.queue_seconds is None:
            self.cached_tokens = progress.cached
            self.queue_seconds = self.timeline[-1].at - self._created_at
        self.prompt_read = min(progress.read, len(self.prompt.ids))
        to_score = len(self.prompt.ids) - self.scored if self.sampling.scores_prompt else 0
        self.scored += min(to_score, len(progress.tokens))
        if generated := progress.tokens[to_score:]:
            self.enter("decode")
            if not self.ids:
                self._first_token_at = time.monotonic()
            self.ids.extend([token.id for token in generated])
            self.mu = generated[-1].mu
        if progress.tokens:
            self.tries_to_grow = 0
            self._unread += progress.tokens
            self.unread_since = self.unread_since or time.monotonic()
            self._news.set()
        got_further = bool(progress.tokens) or progress.read > self.furthest
        self.furthest = max(self.furthest, progress.read)
        return got_further

    def status(self, waits_for: Awaited | None) -> RequestStatus:
        state: Literal["waiting", "reading", "writing"] = "waiting"
        if not waits_for:
            is_decoding = bool(self.ids) and self.prompt_read == len(self.prompt.ids)
            state = "writing" if is_decoding else "reading"
        now = time.monotonic()
        return RequestStatus(
            id=self.id,
            state=state,
            prompt_tokens=len(self.prompt.ids),
            prompt_read=self.prompt_read,
            answer_tokens=len(self.ids),
            tokens_per_second=max(0, len(self.ids) - 1) / max(now - self._first_token_at, 0.05),
            seconds=now - self._created_at,
            waits_for=waits_for,
        )

    def _context_with(self, more_tokens: int) -> int:
        is_past_the_promise = len(self.ids) >= self.promised_tokens
        most = min(self.max_tokens, len(self.ids) + ROOM_TO_GO_ON) if is_past_the_promise else self.promised_tokens
        return min(self.length + more_tokens, len(self.prompt.ids) + most)
