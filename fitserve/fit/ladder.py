"""What is given up, and in which order."""

from enum import Enum, auto
from typing import Any, NamedTuple

from fitserve.fit.memory import ModelShape
from fitserve.fit.settings import DEFAULT_MIN_CONTEXT, RequestedSettings

ROOMY_CONTEXT = 32768
MODEST_CONTEXT = 8192
LEAST_UBATCH = 32
HEADS_GUESSES = 3  # more gain little


class Strategy(Enum):
    BALANCED = auto()
    SPEED = auto()  # an automatic context goes before anything that answers would feel
    CONTEXT = auto()  # and here after everything but the model's place


class Step(NamedTuple):
    setting: str
    value: Any
    must_save: float = 0.0  # as a share of the budget


class Ladder:
    """Each list leaves out pinned settings and stays above the floors."""

    def __init__(self, requested: RequestedSettings, shape: ModelShape, strategy: Strategy) -> None:
        self._wish, self._shape, self._strategy = requested, shape, strategy
        self._has_head = shape.has_head and not shape.head_problem and requested.mtp is not False
        self._floors = {"context": requested.min_context or DEFAULT_MIN_CONTEXT, "ubatch": shape.min_ubatch}
        self._floors["speculation"] = int(self._has_head and requested.pins("mtp"))

    def to_keep_in_place(self) -> list[Step]:
        """To keep the whole model on the GPUs; with none, in RAM; with a named placement, where it was put."""
        for_speed, for_context = (self._strategy is each for each in (Strategy.SPEED, Strategy.CONTEXT))
        first_context = self._automatic(Step("context", MODEST_CONTEXT if for_speed else ROOMY_CONTEXT))
        guessers = Step("mtp", False), Step("speculation", 0)
        return self._allowed(
            None if for_speed else Step("draft", False),
            Step("swa_full", False),
            None if for_context else first_context,
            Step("moe_cache", 0),
            Step("prompt_cache", 0),
            Step("speculation", HEADS_GUESSES if self._has_head or for_speed else 0),
            Step("ubatch", 256),
            self._automatic(Step("kv_type", "q8_0")),
            self._automatic(Step("parallel", 1, must_save=0.05)),
            Step("draft", False),
            *guessers,
            Step("context", ROOMY_CONTEXT),
            None if self._shape.experts else Step("context", MODEST_CONTEXT),
            Step("projector_on_gpu", False),
        )

    def before_spilling(self, *, keep_ubatch: bool) -> list[Step]:
        """All taken at once, when part of the model must go to the host anyway."""
        experts, strategy = self._shape.experts, self._strategy
        roomy = strategy is Strategy.CONTEXT or (experts and strategy is Strategy.BALANCED)
        keeps_head = self._has_head and experts  # it then displaces only experts, most of which no token reads
        return self._allowed(
            Step("draft", False),
            Step("swa_full", False),
            self._automatic(Step("context", ROOMY_CONTEXT if roomy else MODEST_CONTEXT)),
            Step("projector_on_gpu", False),
            None if keeps_head else Step("mtp", False),
            None if keeps_head or not self._shape.takes_rollback else self._automatic(Step("speculation", 0)),
            self._automatic(Step("kv_type", "q8_0")),
            None if keep_ubatch else Step("ubatch", 512),
            Step("context", ROOMY_CONTEXT),
        )

    def to_spill(self, *, partly: bool) -> list[Step]:
        """To relieve the GPUs."""
        some = [
            Step("cpu_moe_layers", self._shape.blocks) if self._shape.experts else None,
            Step("moe_cache", 0),
            Step("gpu_layers", 0),
            Step("op_offload", False),
        ]
        must_stay = self._wish.pins("gpu_layers") and self._wish.gpu_layers != 0
        return self._allowed(*(some if partly else ()), None if must_stay else Step("devices", ()))

    def when_host_is_short(self) -> list[Step]:
        return self._allowed(
            Step("prompt_cache", 0),
            Step("mtp", False),
            Step("speculation", 0),
            Step("repack", False),
            Step("context", MODEST_CONTEXT),
            Step("ubatch", 128),
            self._automatic(Step("parallel", 1)),
            Step("context", 0),
            Step("ubatch", LEAST_UBATCH),
            Step("parallel", 1),
            Step("kv_type", "q8_0"),
        )

    def to_page_from_disk(self) -> list[Step]:
        """All taken at once, when the weights cannot stay in RAM."""
        return self._allowed(
            Step("repack", False),
            Step("load_mode", "mmap"),
            Step("prompt_cache", 0),
            self._automatic(Step("context", MODEST_CONTEXT)),
        )

    def _automatic(self, step: Step) -> Step | None:
        return None if self._wish.names(step.setting) else step

    def _allowed(self, *steps: Step | None) -> list[Step]:
        return [
            step._replace(value=max(step.value, self._floors[step.setting])) if step.setting in self._floors else step
            for step in steps
            if step and not self._wish.pins(step.setting) and not (self._shape.embedding and step.setting == "ubatch")
        ]
