"""Lower settings one step of the ladder at a time until they fit, and then restore what fits again."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from fitserve.fit.ladder import MODEST_CONTEXT, ROOMY_CONTEXT, Ladder, Step, Strategy
from fitserve.fit.memory import HOST
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.planner import card_choice
from fitserve.fit.planner.defaults import UBATCH_OVER_CONTEXT, allowed_settings, automatic_context, with_derived
from fitserve.fit.planner.estimates import Estimate, Estimator
from fitserve.fit.planner.ranking import depth_in_play, step_seconds
from fitserve.fit.planner.reasons import Reason, changes_between
from fitserve.fit.settings import REPORTED, ROWS, RequestedSettings, Settings, is_lower, is_quantized
from fitserve.fit.sizes import MiB

LARGEST_AUTOMATIC_UBATCH = 4096
LARGEST_UBATCH_BESIDE_EXPERT_CACHE = 8192
LEAST_AUTOMATIC_EXPERT_CACHE = 512 * MiB
POOR_GUESSES_BEFORE_BISECTING = 3

Room = dict[str, int] | None  # the bytes left under each limit; None where the engine refuses the settings
GivenUp = list[Step]  # for each step that was taken, the step that undoes it


class Search:
    """One search from the wanted settings. Each public method gives up more than the one before it.

    They return None if even their lowest settings do not fit. `lowest` then says what is missing.
    """

    def __init__(self, wanted: Settings, requested: RequestedSettings, strategy: Strategy, estimator: Estimator):
        self._wanted = wanted
        self._requested = requested
        self._strategy = strategy
        self._estimator = estimator
        self._shape, self._budget, self._ceilings = estimator.shape, estimator.budget, estimator.ceilings
        self._start, self._reasons = allowed_settings(wanted, requested, self._shape, self._budget, self._ceilings)
        self._late_reasons: dict[str, Reason] = {}
        self._ladder = Ladder(requested, self._shape, strategy, self._start)
        estimate = estimator.estimate(self._start)
        if estimate is None:
            raise NoFitError(f"the engine refuses these settings: {estimator.refusal}")
        self.lowest = estimate

    def keep_in_place(self) -> Plan | None:
        """Lower only the settings that leave every weight where it was wanted."""
        steps = self._ladder.to_keep_in_place()
        settings, given_up = self._lower_until_it_fits(self._start, steps, self._estimator.estimate)
        return self._finish(settings, given_up)

    def spill_to_host(self) -> Plan | None:
        """Start again from modest settings, and move weights to the host. If that is short too, lower the rest."""

        def estimate_spilled(settings: Settings) -> Estimate | None:
            return self._estimator.estimate(self._spilled(settings))

        steps = self._ladder.before_spilling(keep_ubatch=self._named_ubatch_is_affordable())
        settings, given_up = self._lower_all(self._start, steps)
        settings, also_given_up = self._lower_until_it_fits(
            settings, self._ladder.when_host_is_short(), estimate_spilled
        )
        return self._finish(self._spilled(settings), given_up + also_given_up)

    def page_from_disk(self) -> Plan | None:
        """Search once more without counting mapped weights, which the system then reads as it needs them."""
        self._estimator.pages_from_disk = True
        self._start, given_up = self._lower_all(self._start, self._ladder.to_page_from_disk())
        for step in given_up:
            self._reasons[step.setting] = Reason("the weights do not fit in RAM")
        return self.keep_in_place() or self.spill_to_host()

    def _finish(self, settings: Settings, given_up: GivenUp) -> Plan | None:
        if not self.lowest.fits:
            return None
        settings = self._restore_what_fits(settings, given_up)
        settings = self._use_spare_gpu_memory(settings)
        settings = self._fill_fastest_cards(settings)
        settings = self._pin_experts(settings)
        return self._plan_of(settings)

    # Going down

    def _lower_until_it_fits(
        self, settings: Settings, steps: list[Step], estimate_of: Callable[[Settings], Estimate | None]
    ) -> tuple[Settings, GivenUp]:
        """Take the steps in order, but only those that save memory where it is short."""
        given_up = []
        self.lowest = estimate_of(settings) or self.lowest
        for step in steps:
            if self.lowest.fits:
                break
            lower = self._after_step(settings, step)
            if lower is None:
                continue
            estimate = estimate_of(lower)
            if estimate and estimate.saves_over(self.lowest) > step.must_save * self._budget_in_use():
                given_up.append(_step_back_to(settings, step.setting))
                settings, self.lowest = lower, estimate
        return settings, given_up

    def _lower_all(self, settings: Settings, steps: list[Step]) -> tuple[Settings, GivenUp]:
        """Take every step that the engine accepts."""
        given_up = []
        for step in steps:
            lower = self._after_step(settings, step)
            if lower and self._estimator.estimate(lower):
                given_up.append(_step_back_to(settings, step.setting))
                settings = lower
        return settings, given_up

    def _after_step(self, settings: Settings, step: Step) -> Settings | None:
        """The settings one step lower, or None if the step lowers nothing or is not allowed."""
        if not is_lower(step.setting, step.value, getattr(settings, step.setting)):
            return None
        if step.setting == "kv_type" and self._ceilings.no_risky_options and is_quantized(step.value):
            return None
        lower = self._with(settings, step.setting, step.value)
        # One step can take other settings with it: without a device there is no GPU layer and no expert cache.
        for setting in filter(self._requested.pins, REPORTED):
            if is_lower(setting, getattr(lower, setting), getattr(settings, setting)):
                return None
        return lower

    def _spilled(self, settings: Settings) -> Settings:
        """Move work to the host in the way that decodes fastest at the depth in play, of those that fit."""

        def cost(spilled: Settings) -> tuple[bool, float]:
            estimate = self._estimator.estimate(spilled)
            if not estimate or not estimate.fits:
                return True, 0
            return False, step_seconds(self._shape, self._budget, estimate.settings, depth_in_play(settings))

        ways = self._ladder.ways_to_spill(partly=not self._ceilings.no_partial_offload)
        return min((self._spilled_by(steps, settings) for steps in ways), key=cost)

    def _spilled_by(self, steps: list[Step], settings: Settings) -> Settings:
        """Move as little to the host as lets the GPUs hold the rest."""
        given_up = []
        for step in steps:
            if _fits(self._gpu_room(settings)):
                break
            if lower := self._after_step(settings, step):
                given_up.append(_step_back_to(settings, step.setting))
                settings = lower
        # Each step moved all that it could, so take back what fits.
        if settings.devices and _fits(self._gpu_room(settings)):
            for step in reversed(given_up):
                settings = self._raise(settings, step, self._gpu_room)
        gpus_are_idle = not settings.gpu_layers and not settings.op_offload
        if given_up and gpus_are_idle:
            return self._after_step(settings, Step("devices", ())) or settings
        return settings

    def _named_ubatch_is_affordable(self) -> bool:
        """A named ubatch stays while its workspace is under a third of the budget."""
        if not self._requested.names("ubatch"):
            return False
        settings, _ = self._lower_all(self._start, self._ladder.before_spilling(keep_ubatch=True))
        estimate = self._estimator.estimate(settings)
        memory = estimate.memory if estimate else ()
        workspace = sum(usage.compute for usage in memory if usage.device in self._devices_in_use())
        return workspace < self._budget_in_use() / 3

    # Going back up

    def _restore_what_fits(self, settings: Settings, given_up: GivenUp) -> Settings:
        """Raise each lowered setting again as far as it fits, starting with the one lowered last."""
        for step in reversed(given_up):
            if step.setting == "context" and not self._requested.names("context"):
                step = Step("context", min(step.value, self._context_worth_having(settings)))
            settings = self._raise(settings, step, self._room)
        return settings

    def _context_worth_having(self, settings: Settings) -> int:
        requested = self._requested
        context = automatic_context(requested, self._shape, self._budget, settings)
        # Who names only one of these two wants the spare memory to go to the other.
        if settings.cpu_moe_layers and requested.names("ubatch") != requested.names("moe_cache"):
            return min(context, max(ROOMY_CONTEXT, requested.min_context or 0))
        return context

    def _use_spare_gpu_memory(self, settings: Settings) -> Settings:
        """With weights on the host, a larger ubatch speeds up prefill, and an expert cache speeds up decode."""
        gpu_computes_for_host = (
            settings.devices and settings.op_offload and not settings.all_on_gpus(self._shape.layers)
        )
        if not gpu_computes_for_host or self._shape.embedding or self._estimator.pages_from_disk:
            return settings
        if self._is_left_to_us("ubatch"):
            return self._raise(settings, Step("ubatch", self._largest_useful_ubatch(settings)), self._room)
        if settings.cpu_moe_layers and self._is_left_to_us("moe_cache"):
            with_cache = self._raise(settings, Step("moe_cache", self._budget_in_use()), self._room)
            if with_cache.moe_cache >= LEAST_AUTOMATIC_EXPERT_CACHE:
                return with_cache
        return settings

    def _pin_experts(self, settings: Settings) -> Settings:
        """An expert cache uploads its misses at the link's full speed only from page-locked memory, never mapped."""
        uploads = settings.moe_cache and settings.cpu_moe_layers and not settings.no_host
        over_a_bus = not any(device.unified or device.remote for device in map(self._budget.device, settings.devices))
        allowed = self._is_left_to_us("load_mode") and not self._ceilings.no_pinned_experts
        if uploads and over_a_bus and allowed and not self._estimator.pages_from_disk:
            return self._raise(settings, Step("load_mode", "none"), self._room)
        return settings

    def _largest_useful_ubatch(self, settings: Settings) -> int:
        limits = (
            LARGEST_UBATCH_BESIDE_EXPERT_CACHE if settings.moe_cache else LARGEST_AUTOMATIC_UBATCH,
            max(settings.context, MODEST_CONTEXT),
            self._requested.batch,
            self._ceilings.ubatch,
        )
        return min(limit for limit in limits if limit)

    def _raise(self, settings: Settings, target: Step, room_of: Callable[[Settings], Room]) -> Settings:
        """Raise one setting towards the target, as far as it fits."""
        setting = target.setting
        current = getattr(settings, setting)
        if not is_lower(setting, current, target.value):
            return settings
        values = _values_between(setting, current, target.value)
        best = _last_that_fits(values, lambda value: room_of(self._with(settings, setting, value)))
        return self._with(settings, setting, best)

    # Cards of different speeds

    def _fill_fastest_cards(self, settings: Settings) -> Settings:
        """Leave the slower cards only what the faster cannot hold. Spare automatic context is not worth much speed."""
        has_choice = settings.gpu_layers and card_choice.moves_to_faster_cards(settings.devices, self._budget)
        if not has_choice or not card_choice.are_left_to_us(self._requested):
            return settings
        best = self._moved_to_faster_cards(settings)
        usual = MODEST_CONTEXT if self._strategy is Strategy.SPEED else ROOMY_CONTEXT
        enough = max(usual, settings.ubatch, self._requested.min_context or 0)
        has_spare_context = settings.context > enough and self._is_left_to_us("context")
        if has_spare_context and self._strategy is not Strategy.CONTEXT:
            shorter = self._moved_to_faster_cards(self._with(settings, "context", enough))
            if card_choice.gain(best, shorter, self._budget) >= card_choice.NOTABLE_GAIN:
                best = self._raise(shorter, Step("context", settings.context), self._room)
                self._late_reasons["context"] = Reason(card_choice.KEEPS_TO_FASTER_CARDS)
        return best

    def _moved_to_faster_cards(self, settings: Settings) -> Settings:
        """The settings with a split of their own, and without the cards that it leaves empty."""
        placed = (self._estimator.estimate(settings) or self.lowest).settings
        layers = dict.fromkeys(settings.devices, 0) | dict(zip(placed.devices, placed.layer_split, strict=True))

        def with_split(split: dict[str, int]) -> Settings:
            return replace(settings, layer_split=tuple(split.values()))

        def room_on_each_card(split: dict[str, int]) -> Room:
            estimate = self._estimator.estimate(with_split(split))
            return estimate.room | estimate.device_room if estimate else None

        for slow, fast in card_choice.moves_to_faster_cards(settings.devices, self._budget):
            moved = range(layers[slow] + 1)
            splits = [layers | {slow: layers[slow] - count, fast: layers[fast] + count} for count in moved]
            layers = _last_that_fits(splits, room_on_each_card)
        used = {card: count for card, count in layers.items() if count}
        return self._with(with_split(used), "devices", tuple(used))

    # The result

    def _plan_of(self, settings: Settings) -> Plan:
        """Drop what the settings have no use for, and give every change its reason."""
        reasons = dict(self._late_reasons)
        if settings.ubatch > settings.context:  # the engine would cut it without a word
            settings = self._with(settings, "ubatch", settings.context)
            reasons["ubatch"] = Reason(UBATCH_OVER_CONTEXT)
        if settings.moe_cache and settings.all_on_gpus(self._shape.layers):
            settings = self._with(settings, "moe_cache", 0)
            reasons["moe_cache"] = Reason("every expert is on a GPU already")
        for setting, reason in self._reasons.items():
            # A setting that memory cut further than a rule did is explained by memory.
            if getattr(settings, setting) == getattr(self._start, setting):
                reasons.setdefault(setting, reason)

        estimate = self._estimator.estimate(settings) or self.lowest
        wanted = self._wanted
        may_idle = card_choice.are_left_to_us(self._requested) or self._requested.tensor_split
        if estimate.settings.devices and may_idle and "devices" not in reasons:
            wanted = replace(wanted, devices=estimate.settings.devices)  # an idle card is no loss in itself
        changes = changes_between(wanted, estimate, self._requested, self._shape, self._budget, reasons)
        return Plan(
            settings=estimate.settings,
            memory=estimate.memory,
            budget=self._budget,
            wanted=self._wanted,
            changes=changes,
            causes={setting: reason.cause for setting, reason in reasons.items() if reason.cause},
            pages_from_disk=self._estimator.pages_from_disk,
        )

    def _with(self, settings: Settings, setting: str, value: Any) -> Settings:
        return with_derived(replace(settings, **{setting: value}), self._requested, self._shape)

    def _is_left_to_us(self, setting: str) -> bool:
        return not self._requested.names(setting) and not self._requested.pins(setting)

    def _devices_in_use(self) -> tuple[str, ...]:
        return self._start.devices or (HOST,)

    def _budget_in_use(self) -> int:
        return sum(self._budget.of(device) for device in self._devices_in_use())

    def _room(self, settings: Settings) -> Room:
        estimate = self._estimator.estimate(settings)
        return estimate.room if estimate else None

    def _gpu_room(self, settings: Settings) -> Room:
        room = self._room(settings)
        if room is None:
            return None
        return {limit: left for limit, left in room.items() if limit != HOST}


def _step_back_to(settings: Settings, setting: str) -> Step:
    return Step(setting, getattr(settings, setting))


def _fits(room: Room) -> bool:
    return room is not None and all(left >= 0 for left in room.values())


def _values_between(setting: str, current: Any, best: Any) -> list[Any]:
    """The values worth trying for a setting, from `current` to `best`, both included."""
    row = ROWS[setting]
    between: Sequence[int] = ()
    if row.step and best < current:  # fewer is better, as with cpu_moe_layers
        between = range(current - 1, best, -1)
    elif row.step:
        next_multiple = (current // row.step + 1) * row.step
        between = range(next_multiple, best, row.step)
    elif row.doubles_from:
        doublings = (row.doubles_from * 2**power for power in range(best.bit_length()))
        between = [value for value in doublings if current < value < best]
    return [current, *between, best]


def _last_that_fits(values: Sequence[Any], room_at: Callable[[Any], Room]) -> Any:
    """Find the last value that fits, given that the first does.

    Each try is a dry run. Memory is close to linear in a setting, so interpolation needs fewer than bisection.
    """
    low, high = 0, len(values) - 1
    high_room = room_at(values[high])
    if _fits(high_room):
        return values[high]
    low_room = room_at(values[low])
    poor_guesses = 0
    while high - low > 1:
        span = high - low
        share = _share_that_fits(low_room, high_room) if poor_guesses < POOR_GUESSES_BEFORE_BISECTING else 0.5
        guess = min(max(low + int(span * share), low + 1), high - 1)
        room = room_at(values[guess])
        if _fits(room):
            low, low_room = guess, room
        else:
            high, high_room = guess, room
        if high - low > span / 2:
            poor_guesses += 1
    return values[low]


def _share_that_fits(low: Room, high: Room) -> float:
    """How far along the straight line from `low` to `high` the first limit is reached."""
    if low is None or high is None:
        return 0.5
    exceeded = [limit for limit, left in high.items() if left < 0]
    return min((max(0, low[limit]) / max(1, low[limit] - high[limit]) for limit in exceeded), default=0.5)
