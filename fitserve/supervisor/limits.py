"""Put new limits or settings into force: ask the models, share out what is allowed, and have each take its share."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from fitserve.fit.budget import Limits, changes_in_words
from fitserve.fit.device_amounts import DeviceAmounts
from fitserve.fit.memory import HOST, footprints
from fitserve.fit.planner.reasons import BEFORE_ADVICE
from fitserve.fit.settings import NAMEABLE, RequestedSettings
from fitserve.fit.sharing import Claim
from fitserve.models.names import shards
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.file_stamps import stamps_of
from fitserve.supervisor.arbiter import Arbiter
from fitserve.supervisor.model.lifecycle import Lifecycle
from fitserve.supervisor.model.moves import LimitsChanged, TryLimits, Verdict
from fitserve.supervisor.record.log import ModelLog
from fitserve.supervisor.states import LOADED, State

TRIES = 3  # a worker can die while it is asked
MOST_UNLOADED_ASKED = 3  # each starts a worker

NewSettings = Mapping[Lifecycle, RequestedSettings]
Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]


class LimitChanger:
    def __init__(self, arbiter: Arbiter, models: Callable[[], Sequence[Lifecycle]], spawn: Spawn) -> None:
        self._arbiter = arbiter
        self._models = models
        self._spawn = spawn
        self._deciding = asyncio.Lock()
        self._applying: asyncio.Task[None] | None = None

    async def change(self, changes: Mapping[str, DeviceAmounts | None]) -> None:
        """Returns once the models have refitted. Raises `BadInputError` before anything has changed."""
        await self.decide(changes, {})
        await self.until_applied()

    async def decide(self, changes: Mapping[str, DeviceAmounts | None], settings: NewSettings) -> None:
        """Accept the limits, and spawn the refits. Before they begin, the caller gives the models these `settings`.

        Limits that still wait for a long answer hold up no later ones, which take their place.
        """
        async with self._deciding:
            limits = replace(self._arbiter.limits, **changes)
            if limits != self._arbiter.limits or settings:
                if limits.max_ram and limits.max_ram != self._arbiter.limits.max_ram:
                    self._arbiter.parked.shrink_to(0)
                claims = await self._claims_under(limits, settings)
                if self._applying:
                    self._applying.cancel()
                    await asyncio.wait([self._applying])
                self._arbiter.limits = limits
                self._applying = self._spawn(self._apply(claims))

    async def until_applied(self) -> None:
        while self._applying and not self._applying.done():
            await asyncio.wait([self._applying])
            async with self._deciding:  # it may have been cancelled for limits that are yet to start
                pass

    async def _claims_under(self, limits: Limits, settings: NewSettings) -> list[Claim]:
        """Every model that is loaded, or loads at start, must be able to meet the limits."""
        models = [model for model in self._models() if _can_be_asked(model)]
        bound = [model for model in models if _holds_memory(model) or self._arbiter.is_resident(model.spec.id)]
        if not bound:
            await self._require_one_to_fit(models, limits)
        claims = []
        for model in bound:
            if limits == self._arbiter.limits and not _holds_memory(model):
                continue
            claim, refusal = await _verdict(model, limits, settings.get(model))
            if refusal and model in settings:
                raise BadInputError(f"{model.spec.id} cannot take its new settings: {refusal}. Nothing was changed.")
            if refusal:
                raise self._refused(model, limits, refusal)
            if claim:
                claims.append(claim._replace(must_stay=_holds_memory(model)))
        return claims

    async def _require_one_to_fit(self, models: Sequence[Lifecycle], limits: Limits) -> None:
        """With nothing loaded, limits are refused only if they leave no room for the models with the smallest files."""
        sizes = {model: await _file_bytes(model) for model in models}
        refusals = []
        for model in sorted(models, key=sizes.__getitem__)[:MOST_UNLOADED_ASKED]:
            _, refusal = await _verdict(model, limits)
            if not refusal:
                return
            refusals.append(self._refused(model, limits, refusal))
        if refusals:
            raise refusals[0]

    def _refused(self, model: Lifecycle, limits: Limits, reason: str) -> BadInputError:
        change = changes_in_words(self._arbiter.limits, limits)
        lack, is_shortage, _ = reason.partition(BEFORE_ADVICE)  # that advice is about the flags of a start
        pins = ", ".join(name for name in NAMEABLE if model.spec.requested.pins(name))
        advice = f" Allow it at least that much more{pins and f', since it pins {pins}'}." if is_shortage else ""
        return BadInputError(
            f"{model.spec.id} cannot be served with {change}: {lack}.{advice} The limits stay as they were."
        )

    async def _apply(self, claims: Sequence[Claim]) -> None:
        with self._arbiter.sharing_anew(claims) as shares:

            def growth_on_gpus(model: Lifecycle) -> int:
                held, share = footprints(model.snapshot.memory), shares.get(model.spec.id, {})
                return sum(size - held.get(device, 0) for device, size in share.items() if device != HOST)

            for model in sorted(self._models(), key=growth_on_gpus):  # memory must be given up before it is taken
                await self._refit(model)

    async def _refit(self, model: Lifecycle) -> None:
        """The wait for running answers is here, and not in the model's task, which must go on serving them."""
        try:
            while context := await model.ask(LimitsChanged()):
                ModelLog(model.spec.id).limit_waits(context, model.answers.needed_context)
                await model.answers.until_all_fit(context)
        finally:
            model.answers.coming_context = None

        def is_within_limits() -> bool:
            load = model.snapshot.load
            return not _holds_memory(model) or (load is not None and load.limits == self._arbiter.limits)

        await self._arbiter.until(is_within_limits)  # after a crash, it is the recovery that plans under them
        if _holds_memory(model):  # the share of one that is unloaded is kept until all have planned
            self._arbiter.share_taken(model.spec.id)


async def _verdict(model: Lifecycle, limits: Limits, requested: RequestedSettings | None = None) -> Verdict:
    for _ in range(TRIES):
        verdict = await model.ask(TryLimits(limits, requested))
        if verdict and (verdict.claim or verdict.refusal):
            return verdict
    return Verdict()


async def _file_bytes(model: Lifecycle) -> float:
    if path := model.spec.found_at:  # which spares a library the reading of every header
        stamps = await asyncio.to_thread(stamps_of, map(str, shards(path)))
        return sum(stamp.size for stamp in stamps.values() if stamp)
    located = await model.source.peek()
    if not located:
        return math.inf
    return sum(stamp.size for stamp in located.files.stamps.values() if stamp)


def _can_be_asked(model: Lifecycle) -> bool:
    return not model.source.awaits_download and model.snapshot.state is not State.FAILED


def _holds_memory(model: Lifecycle) -> bool:
    return model.snapshot.state in LOADED or model.snapshot.state is State.LOADING
