"""A loaded model, as a request sees it."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import TypeVar

from fitserve import messages as m
from fitserve.fit.causes import Cause
from fitserve.process.worker import RefusedError, WorkerFailedError
from fitserve.supervisor.errors import BadInputError, ContextExceededError, PoisonousRequestError, QueueFullError
from fitserve.supervisor.requests import ROOM_FOR_AN_OPEN_ANSWER, Request
from fitserve.supervisor.runner import Runner

R = TypeVar("R", bound=m.Reply)

TRIES = 3
EMBEDDED_AT_ONCE = 4096  # tokens; other requests get their turn in between


class Served:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def id(self) -> str:
        return self._runner.spec.id

    @property
    def info(self) -> m.ModelInfo:
        return self._runner.model.info

    @property
    def context(self) -> int:
        return self._runner.context

    @property
    def degraded(self) -> bool:
        return self._runner.record.degraded

    def check_queue(self, present: int) -> None:
        plan, most = self._runner.record.plan, self._runner.site.policy.max_queue
        if present >= most + (plan.settings.parallel if plan else 1):
            raise QueueFullError(f"{most} requests are already waiting for {self.id}. Try again shortly.")

    async def tokenize(self, parts: Sequence[m.Part], *, add_special: bool) -> m.Prompt:
        ids = (await self._call(m.Tokenize(list(parts), add_special), m.Tokenized)).ids
        return m.Prompt(ids, [part.data for part in parts if isinstance(part, m.Picture)])

    async def detokenize(self, ids: Sequence[int]) -> list[bytes]:
        return (await self._call(m.Detokenize(list(ids)), m.Detokenized)).pieces

    async def check_grammar(self, grammar: str) -> None:
        await self._call(m.CheckGrammar(grammar), m.Done)

    async def start(
        self, prompt: m.Prompt, sampling: m.Sampling, max_tokens: int | None, *, request_id: str
    ) -> Request:
        await self._admit(prompt, min(max_tokens or ROOM_FOR_AN_OPEN_ANSWER, 4 * ROOM_FOR_AN_OPEN_ANSWER))
        requests = self._runner.requests
        self.check_queue(len(requests))
        request = Request(request_id, prompt, sampling, max_tokens, self.context, requests)
        requests.add(request)
        return request

    async def embed(self, inputs: Sequence[m.Prompt]) -> list[bytes]:
        for prompt in inputs:
            await self._admit(prompt, answer=0)
        vectors = []
        for chunk in _chunks(inputs):
            vectors += (await self._call(m.Embed(chunk), m.Embedded)).vectors
        return vectors

    async def _admit(self, prompt: m.Prompt, answer: int) -> None:
        if not prompt.ids:
            raise BadInputError("The prompt is empty. Send at least one token.")
        needed = len(prompt.ids) + bool(answer)
        await self._runner.worker()
        for _ in range(TRIES):  # the worker can die while it plans for this
            if needed <= self.context:
                break
            await self._runner.grow(needed, answer)
            await self._runner.worker()
        if needed > self.context:
            raise ContextExceededError(
                f"This model's maximum context length is {self.context} tokens, but the prompt has "
                f"{len(prompt.ids)} tokens.{self._runner.why_context_is_short()} Shorten the prompt."
            )

    async def _call(self, call: m.Call, expected: type[R]) -> R:
        failures = 0
        while failures < TRIES:
            worker = await self._runner.worker()
            try:
                return await worker.call(call, expected)
            except RefusedError as error:
                raise BadInputError(str(error)) from error
            except WorkerFailedError as error:
                if error.failure.cause is Cause.NONE:  # it met a reload
                    await asyncio.sleep(0)
                else:
                    failures += 1
                    self._runner.worker_failed(worker, error)
        raise PoisonousRequestError("The engine failed each time it was given this request, so it is refused.")


def _chunks(inputs: Sequence[m.Prompt]) -> Iterator[list[m.TokenIds]]:
    chunk: list[m.TokenIds] = []
    size = 0
    for prompt in inputs:
        chunk.append(prompt.ids)
        size += len(prompt.ids)
        if size >= EMBEDDED_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
