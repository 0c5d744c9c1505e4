"""The order in which the planner gives settings up. docs/fitting.md tells users the same order."""

from enum import Enum, auto
from typing import Any, NamedTuple

from fitserve.fit.memory import ModelShape
from fitserve.fit.settings import DEFAULT_MIN_CONTEXT, RequestedSettings, Settings

ROOMY_CONTEXT = 32768
MODEST_CONTEXT = 8192
LEAST_UBATCH = 32
HEAD_DRAFT_TOKENS = 3  # a longer draft from an MTP head gains little


class Strategy(Enum):
    """When an automatic context gives way. --prefer chooses one."""

    BALANCED = auto()
    SPEED = auto()  # before anything that would slow decode
    CONTEXT = auto()  # after everything but moving weights


class Step(NamedTuple):
    """Set one setting to one value."""

    setting: str
    value: Any
    must_save: float = 0.0  # to be worth taking, as a share of the budget


class Ladder:
    """The steps for each stage of a search. None of them touches a pinned setting or goes below a floor."""

    def __init__(self, requested: RequestedSettings, shape: ModelShape, strategy: Strategy, start: Settings) -> None:
        self._requested, self._shape, self._strategy = requested, shape, strategy
        self._has_head = shape.has_head and not shape.head_problem and requested.mtp is not False
        self._has_named_extras = start.draft or start.swa_full
        # Without a head or a draft model, the copies of a recurrent state serve only n-gram drafts.
        self._copies_for_ngrams = shape.takes_rollback and not start.mtp and not start.draft
        self._floors = {"context": requested.min_context or DEFAULT_MIN_CONTEXT, "ubatch": shape.min_ubatch}
        # A pin also holds up the settings that it depends on.
        if requested.pins("ubatch"):
            self._floors["context"] = max(self._floors["context"], start.ubatch)
        if (start.mtp and requested.pins("mtp")) or (start.draft and requested.pins("draft")):
            self._floors["speculation"] = 1

    def to_keep_in_place(self) -> list[Step]:
        """To keep the whole model on the GPUs; with none, in RAM; with a named placement, where it was put."""
        for_speed = self._strategy is Strategy.SPEED
        for_context = self._strategy is Strategy.CONTEXT
        shorter_context = Step("context", MODEST_CONTEXT if for_speed else ROOMY_CONTEXT)
        no_pipeline = self._if_automatic(Step("pipeline", False))
        no_copies = self._if_automatic(Step("speculation", 0))
        return self._allowed(
            no_pipeline if self._has_named_extras else None,  # it goes before any named setting
            None if for_speed else Step("draft", False),
            Step("swa_full", False),
            no_copies if self._copies_for_ngrams and not for_speed else None,
            None if for_context else self._if_automatic(shorter_context),
            no_pipeline,
            Step("moe_cache", 0),
            Step("prompt_cache", 0),
            Step("speculation", HEAD_DRAFT_TOKENS if self._has_head or for_speed else 0),
            Step("ubatch", 256),
            self._if_automatic(Step("kv_type", "q8_0")),
            self._if_automatic(Step("parallel", 1, must_save=0.05)),
            Step("draft", False),
            Step("mtp", False),
            Step("speculation", 0),
            Step("pipeline", False),
            Step("context", ROOMY_CONTEXT),
            None if self._shape.experts else Step("context", MODEST_CONTEXT),  # moving experts costs less than this
            Step("projector_on_gpu", False),
        )

    def before_spilling(self, *, keep_ubatch: bool) -> list[Step]:
        """All taken at once, when part of the model must go to the host anyway."""
        has_experts = bool(self._shape.experts)
        roomy = self._strategy is Strategy.CONTEXT or (has_experts and self._strategy is Strategy.BALANCED)
        # Beside experts, a head displaces only weights that most tokens do not read.
        keeps_head = self._has_head and has_experts
        drops_rollback = self._shape.takes_rollback and not keeps_head
        return self._allowed(
            Step("pipeline", False),
            Step("draft", False),
            Step("swa_full", False),
            self._if_automatic(Step("context", ROOMY_CONTEXT if roomy else MODEST_CONTEXT)),
            Step("projector_on_gpu", False),
            None if keeps_head else Step("mtp", False),
            self._if_automatic(Step("speculation", 0)) if drops_rollback else None,
            self._if_automatic(Step("kv_type", "q8_0")),
            None if keep_ubatch else Step("ubatch", 512),
            Step("context", ROOMY_CONTEXT),
        )

    def ways_to_spill(self, *, partly: bool) -> list[list[Step]]:
        """The ways to move work from the GPUs to the host. Unless `partly`, the only one is to leave them altogether.

        A dense model can move whole layers, or first only their feed-forward weights, so that attention stays on a GPU.
        """
        if not partly:
            return [self._allowed(Step("devices", ()))]
        usual = self._allowed(
            Step("cpu_moe_layers", self._shape.blocks) if self._shape.experts else None,
            Step("moe_cache", 0),
            Step("gpu_layers", 0),
            Step("op_offload", False),
            Step("devices", ()),
        )
        if not self._may_move_ffn():
            return [usual]
        return [usual, [Step("cpu_ffn_layers", self._shape.blocks), *usual]]

    def when_host_is_short(self) -> list[Step]:
        """To fit what was moved to the host. These go all the way down."""
        return self._allowed(
            Step("prompt_cache", 0),
            Step("mtp", False),
            Step("speculation", 0),
            Step("repack", False),
            Step("context", MODEST_CONTEXT),
            Step("ubatch", 128),
            self._if_automatic(Step("parallel", 1)),
            Step("context", 0),  # that is, to its floor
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
            self._if_automatic(Step("context", MODEST_CONTEXT)),
        )

    def _may_move_ffn(self) -> bool:
        requested = self._requested
        if not self._shape.is_dense or requested.pins("cpu_ffn_layers"):
            return False
        if requested.names("cpu_ffn_layers"):  # automatic layers go first
            return requested.names("gpu_layers") or requested.pins("gpu_layers")
        return not requested.pins("gpu_layers")  # pinned layers stay whole

    def _if_automatic(self, step: Step) -> Step | None:
        return None if self._requested.names(step.setting) else step

    def _allowed(self, *steps: Step | None) -> list[Step]:
        allowed = []
        for step in steps:
            if step is None or self._requested.pins(step.setting):
                continue
            if step.setting == "ubatch" and self._shape.embedding:  # its ubatch follows its context
                continue
            if step.setting in self._floors:
                step = step._replace(value=max(step.value, self._floors[step.setting]))
            allowed.append(step)
        return allowed


def longest_context(requested: RequestedSettings, shape: ModelShape) -> int:
    stretched = (requested.yarn_orig_ctx or shape.trained_context) * (requested.rope_scale or 0)
    return max(shape.trained_context, int(stretched))
