"""Make the drafts of each step: gather what every drafter offers, let the policy choose, and learn from the outcome."""

import time
from collections import Counter
from weakref import WeakKeyDictionary

from fitserve.engine.binding.context import Context, Span
from fitserve.engine.decode.sequence import Sequence
from fitserve.engine.prefix_cache.prefixes import Slot
from fitserve.engine.speculative.draft_length import (
    LEAST_SPEEDUP,
    NGRAM,
    AcceptanceRate,
    DraftChoice,
    DraftLengthPolicy,
    Prospect,
    Source,
    Workload,
    most_draft_tokens,
)
from fitserve.engine.speculative.draft_model import DraftRequest, ModelDrafter
from fitserve.engine.speculative.head import Head
from fitserve.engine.speculative.ngram import NgramDrafter
from fitserve.fit.causes import Cause
from fitserve.fit.planner.speed import USUAL_HEAD_ODDS
from fitserve.protocol.messages import Tally
from fitserve.protocol.tokens import Token
from fitserve.worker.drafting_flag import drafting_flag

NO_TOKEN = -1


class Speculator:
    """The scheduler's one way into speculative decoding."""

    def __init__(self, context: Context, *, enabled: bool) -> None:
        self.enabled = enabled
        self.head: Head | None = None
        self._context = context
        self._settings = context.settings
        self._policy = DraftLengthPolicy()
        self._ngrams: WeakKeyDictionary[Sequence, NgramDrafter] = WeakKeyDictionary()
        self._models: dict[str, Head | ModelDrafter] = {}
        self._rates: dict[str, AcceptanceRate] = {}  # of those models
        self._head_pays = context.settings.all_on_gpus(context.file.shape.layers)  # until it has been timed
        self._tally = _empty_tally()
        # Of the current step:
        self._workload = Workload(0, 0)
        self._choices: dict[Sequence, DraftChoice] = {}
        self._drafting_seconds = 0.0

    def add(self, drafter: Head | ModelDrafter) -> None:
        self._models[drafter.name] = drafter
        self._rates[drafter.name] = AcceptanceRate(USUAL_HEAD_ODDS)
        if isinstance(drafter, Head):
            self.head = drafter
            self.before_prefill()

    def before_prefill(self) -> None:
        """Let the head take part in prefill only while its drafts pay."""
        if self.head:
            self.head.prefill_prompts(wanted=self._head_pays)

    def follow(self, span: Span, sequence: Sequence, *, index: int, row: int, kept: int) -> None:
        """Show the head the first `kept` tokens of a span, at `index` in the sequence and `row` in the last batch."""
        if not self.head:
            return
        if not span.outputs:  # the model may still be computing, and its failure must not be laid on the head
            self._context.synchronize()
        with drafting_flag.raised(Cause.HEAD):
            self.head.follow(span, sequence.tokens, index=index, row=row, kept=kept)

    def draft(self, decoding: list[tuple[Sequence, Slot]], room: int) -> list[list[int]]:
        """Make each decoding sequence's draft, which may be empty. `room` is the size of the batch."""
        self._workload = Workload.of(len(decoding), sum(len(slot.tokens) for _, slot in decoding))
        self._choices = {}
        self._drafting_seconds = 0.0
        no_drafts: list[list[int]] = [[] for _ in decoding]
        room = most_draft_tokens(self._settings, room=room, sequences=len(decoding))
        if not self.enabled or not decoding or room <= 0:
            return no_drafts

        ngram_drafts, prospects = self._propose_ngrams(decoding, room)
        if not self._models and not any(ngram_drafts):
            return no_drafts
        for rate in self._rates.values():
            rate.fade()
        # A recurrent model computes sequences together only as far as they are equally long.
        alike = bool(self._settings.rollback)
        plan = self._policy.choose(self._workload, prospects, map(self._source, self._models), room=room, alike=alike)
        if plan is None:
            return no_drafts

        self._choices = {sequence: choice for (sequence, _), choice in zip(decoding, plan.choices, strict=True)}
        model_drafts = self._draft_with_model(decoding)
        drafts = []
        for (sequence, _), choice, ngram_draft in zip(decoding, plan.choices, ngram_drafts, strict=True):
            draft = ngram_draft if choice.source == NGRAM else model_drafts.get(sequence, [])
            drafts.append(draft[: choice.length])
        if alike:
            shortest = min(map(len, drafts))
            return [draft[:shortest] for draft in drafts]
        return drafts

    def count_accepted(self, sequence: Sequence, draft: list[int], sampled: list[Token]) -> int:
        """Count the draft tokens that sampling agreed with, and learn from that."""
        choice = self._choices.get(sequence)
        if choice is None:
            return 0
        ids = [token.id for token in sampled]
        accepted = sum(token == drafted for token, drafted in zip(ids, draft, strict=False))
        if choice.source != NGRAM:  # a model that gave up early would have been wrong
            self._rates[choice.source].update([*draft, NO_TOKEN][: choice.length], ids)
        self._tally.drafted[choice.source] += len(draft)
        self._tally.accepted[choice.source] += accepted
        return accepted

    def record_step(self, *, drafted: int, tokens: int, depth: int, seconds: float) -> None:
        """Learn from the time of a step without prefill. `seconds` includes drafting."""
        self._policy.record_step(self._workload, drafted, seconds - self._drafting_seconds)
        if self._workload.sequences == 1:
            self._tally.tokens += tokens
            self._tally.seconds += seconds
            self._tally.depth = depth
        if self.head and self._drafting_seconds:
            self._judge_head(self.head.name)

    def take_tally(self) -> Tally:
        tally = self._tally
        self._tally = _empty_tally()
        if tally.tokens:
            tally.step_seconds = self._policy.plain_seconds(Workload.of(1, tally.depth))
        return tally

    def _source(self, name: str) -> Source:
        drafter = self._models[name]
        return Source(name, self._rates[name].chance, drafter.longest, drafter.drafts_in_one_pass)

    def _propose_ngrams(
        self, decoding: list[tuple[Sequence, Slot]], room: int
    ) -> tuple[list[list[int]], list[Prospect]]:
        drafts = []
        prospects = []
        for sequence, _ in decoding:
            tokens_left = min(sequence.max_length - 1, self._settings.context) - len(sequence.tokens)
            longest = max(0, min(tokens_left, self._settings.rollback or room))
            ngrams = self._ngrams.get(sequence)
            if ngrams is None:
                ngrams = self._ngrams[sequence] = NgramDrafter()
            draft, chance = ngrams.propose(sequence.tokens, longest)
            drafts.append(draft)
            prospects.append(Prospect(longest, len(draft), chance))
        return drafts, prospects

    def _draft_with_model(self, decoding: list[tuple[Sequence, Slot]]) -> dict[Sequence, list[int]]:
        """Run the head or the draft model for the sequences whose choice it is. A plan uses only one of the two."""
        requests = {
            sequence: DraftRequest(
                slot.id, sequence.tokens, sequence.position(len(slot.tokens)), sequence.metadata.scope
            )
            for sequence, slot in decoding
            if self._choices[sequence].source != NGRAM
        }
        if not requests:
            return {}
        longest = max((self._choices[sequence] for sequence in requests), key=lambda choice: choice.length)
        started = time.perf_counter()
        drafter = self._models[longest.source]
        with drafting_flag.raised(Cause.HEAD if drafter is self.head else Cause.DRAFT):
            drafts = drafter.draft(list(requests.values()), longest.length)
        self._drafting_seconds = time.perf_counter() - started
        if drafts is None:
            for sequence in requests:
                del self._choices[sequence]
            return {}
        passes = 1 if drafter.drafts_in_one_pass else min(longest.length, 1 + max(map(len, drafts)))
        self._policy.record_drafting(self._workload, longest.source, self._drafting_seconds / passes)
        return dict(zip(requests, drafts, strict=True))

    def _judge_head(self, name: str) -> None:
        """Decide from measured times alone whether the head pays, leaving n-grams aside."""
        settings = self._settings
        is_alone = self._workload.sequences == 1
        prospects = [Prospect(settings.rollback or settings.most_draft_tokens, 0, 0)] * self._workload.sequences
        plans = self._policy.plans(
            self._workload, prospects, self._source(name), room=settings.most_draft_tokens, alike=True
        )
        speedup = max((plan.speedup for plan in plans if plan.is_timed), default=None)
        if speedup is None:
            return
        if is_alone:
            self._tally.head_gain = max(1.0, speedup)
            self._head_pays = speedup >= LEAST_SPEEDUP
        elif speedup >= LEAST_SPEEDUP:  # a loss in a crowd says nothing about the next answer alone
            self._head_pays = True


def _empty_tally() -> Tally:
    return Tally(drafted=Counter(), accepted=Counter())
