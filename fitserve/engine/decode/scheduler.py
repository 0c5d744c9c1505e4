"""Continuous batching: each step computes one batch that mixes decoding answers with chunks of prefill."""

import time
from typing import TYPE_CHECKING, NamedTuple

from fitserve.engine.batch_cost import SMALL_BATCH, BatchCost
from fitserve.engine.binding.context import Context, Span
from fitserve.engine.binding.log import engine_log
from fitserve.engine.decode.admission import Admission
from fitserve.engine.decode.sequence import Sequence
from fitserve.engine.decode.speculator import Speculator
from fitserve.engine.prefix_cache.kept import KeptConversations
from fitserve.engine.prefix_cache.prefixes import Slot
from fitserve.engine.prefix_cache.slots import SlotCache
from fitserve.protocol.messages import Progress
from fitserve.protocol.tokens import Token

if TYPE_CHECKING:
    from fitserve.engine.binding.projector import Projector

Running = list[tuple[Sequence, Slot]]


class Scheduled(NamedTuple):
    """One sequence's part in a batch. Its span ends with the draft tokens, if it has any."""

    sequence: Sequence
    slot: Slot
    span: Span
    draft: list[int]
    scores: bool  # its rows of logits give the logprobs of the prompt's own tokens


class Scheduler:
    """Serves the requests of one load, a step at a time."""

    def __init__(
        self,
        context: Context,
        batch_cost: BatchCost,
        kept: KeptConversations,
        *,
        can_truncate: bool,
        projector: "Projector | None",
    ) -> None:
        self.cache = SlotCache(context, batch_cost, kept, can_truncate=can_truncate)
        self.requests = Admission(self.cache)
        self.speculator = Speculator(context, enabled=can_truncate or context.rollback > 0)
        self._context = context
        self._projector = projector
        # A recurrent model gives spans of unequal length ubatches of their own, which a sliding window cannot bear.
        self._one_long_span_only = bool(context.file.window) and context.file.shape.recurrent
        self._batch_size = context.largest_batch  # halved while the cache has no room for a whole one
        self._is_pictures_turn = False

    @property
    def busy(self) -> bool:
        return bool(self.requests.running or self.requests.waiting)

    @property
    def only_decoding(self) -> bool:
        """Whether the next step will have no prefill, and so will be as quick as any."""
        running = self.requests.running
        if not running or self.requests.may_admit:
            return False
        return all(_uncomputed(sequence, slot) == 1 for sequence, slot in running.items())

    def step(self) -> list[Progress]:
        """Pick a batch, decode it, and advance the sequences in it."""
        if self.requests.may_admit:
            self.requests.admit()
        started = time.perf_counter()
        batch = self._pick()
        if not batch:
            return self._prefill_tile()
        if not self._decode(batch):
            return []
        progress = self._advance(batch)
        self._record_time(batch, progress, time.perf_counter() - started)
        return progress

    # Pick

    def _pick(self) -> list[Scheduled]:
        """Choose the batch: a token and a draft for each answer, and prefill in the room that is left."""
        if self._pictures_go_next():
            return []
        decoding: Running = []
        prefilling: Running = []
        for sequence, slot in self.requests.running.items():
            if _uncomputed(sequence, slot) == 1:
                decoding.append((sequence, slot))
            else:
                prefilling.append((sequence, slot))

        batch = self._pick_decodes(decoding[: self._batch_size])
        if prefilling:
            room = self._batch_size - sum(len(item.span.tokens) for item in batch)
            if decoding:
                room = min(room, self._fair_share(prefilling))
            spare_rows = self._context.settings.outputs - sum(item.span.outputs for item in batch) - len(prefilling)
            batch += self._pick_prefills(prefilling, room, max(0, spare_rows))
        return batch

    def _pictures_go_next(self) -> bool:
        """Let pictures and text take turns, since a tile cannot share a decode with text."""
        if self._projector is None:
            return False
        self._is_pictures_turn = not self._is_pictures_turn
        running = self.requests.running.items()
        return self._is_pictures_turn and any(len(slot.tokens) in sequence.tiles for sequence, slot in running)

    def _pick_decodes(self, decoding: Running) -> list[Scheduled]:
        may_draft = len(self.requests.running) == 1 or not self._one_long_span_only
        drafts = self.speculator.draft(decoding, room=self._batch_size if may_draft else 0)
        batch = [_schedule(sequence, slot, 1, draft) for (sequence, slot), draft in zip(decoding, drafts, strict=True)]
        return sorted(batch, key=_slot_id)

    def _fair_share(self, prefilling: Running) -> int:
        """How many tokens may be prefilled while answers wait for the step."""
        fair = self.cache.batch_cost.fair_tokens
        if any(_uncomputed(sequence, slot) > fair for sequence, slot in prefilling):
            return fair
        return 2 * fair  # short prompts that came together are better prefilled together

    def _pick_prefills(self, prefilling: Running, room: int, spare_rows: int) -> list[Scheduled]:
        """Share the room among prompts, oldest first. But short ones go first, so as not to wait for a long one.

        Each may have one row of logits. A prompt that is scored needs one for each token, so it also takes those of
        the planned rows that are spare.
        """
        self.speculator.before_prefill()
        short = [(sequence, slot) for sequence, slot in prefilling if _uncomputed(sequence, slot) < room]
        long = [(sequence, slot) for sequence, slot in prefilling if _uncomputed(sequence, slot) >= room]
        in_order = short + long
        if self._one_long_span_only:
            del in_order[1:]

        batch = []
        for sequence, slot in in_order:
            start = len(slot.tokens)
            if room > 0 and start not in sequence.tiles:
                count = min(room, sequence.next_stop(start) - start)
                if sequence.scores_from(start):
                    count = min(count, 1 + spare_rows)
                    spare_rows -= count - 1
                batch.append(_schedule(sequence, slot, count, draft=[]))
                room -= count
        return sorted(batch, key=_slot_id)

    # Decode

    def _decode(self, batch: list[Scheduled]) -> bool:
        """Compute the batch. If the cache has no room for it, make some for the next step and return False."""
        spans = [item.span for item in batch]
        size = sum(len(span.tokens) for span in spans)
        started = time.monotonic()
        if not (self.cache.make_room(size) and self._context.decode(spans)):
            self._find_room()
            return False
        self._batch_size = self._context.largest_batch
        if size >= SMALL_BATCH:
            self._context.synchronize()
            self.cache.batch_cost.record(size, time.monotonic() - started)
        return True

    def _find_room(self) -> None:
        """Evict an idle prefix, or else preempt a request, or else try a smaller batch."""
        if self.cache.evict_idle():
            return
        if self.requests.preempt_newest():
            self.cache.evict_idle()
            return
        if self._batch_size <= 1:
            raise engine_log.error("the cache has no room for a single token")
        self._batch_size //= 2

    def _prefill_tile(self) -> list[Progress]:
        """Prefill one tile of a picture, for the oldest sequence that has come to one."""
        for sequence, slot in self.requests.running.items():
            tile = sequence.tiles.get(len(slot.tokens))
            if tile is None or self._projector is None:
                continue
            if not self.cache.make_room(tile.cells):
                self._find_room()
                return []
            self._projector.prefill(tile, self._context, slot.id, sequence.position(len(slot.tokens)))
            slot.tokens.extend(tile.ids)
            return [_progress(sequence, slot, [])]
        return []

    # Advance

    def _advance(self, batch: list[Scheduled]) -> list[Progress]:
        """Sample from the batch's logits, save the checkpoints that are due, and release what has finished."""
        progress = []
        first_row = 0
        for item in batch:
            progress.append(self._advance_sequence(item, first_row))
            first_row += len(item.span.tokens)
        for sequence, slot, *_ in batch:  # only now, as saving a state may disturb the logits
            if len(slot.tokens) in sequence.checkpoints_due:
                sequence.checkpoints_due.discard(len(slot.tokens))
                self.cache.checkpoint(slot)
            if sequence.finish:
                self.requests.release(sequence)
        return progress

    def _advance_sequence(self, item: Scheduled, first_row: int) -> Progress:
        """Sample a sequence's new tokens, and take its rejected draft tokens back out of the cache."""
        sequence, slot, span, draft, scores = item
        index = len(slot.tokens)
        slot.tokens.extend(span.tokens)
        end_row = first_row + len(span.tokens)
        rows = range(end_row - span.outputs, end_row)
        scoring_rows = min(len(rows), sequence.prompt_length - 1 - index) if scores else 0
        scored = sequence.score(map(self._context.logits, rows[:scoring_rows])) if scores else []
        tokens = self._sample(sequence, rows[scoring_rows:], draft)

        rejected = len(draft) - self.speculator.count_accepted(sequence, draft, tokens)
        kept = len(span.tokens) - rejected
        self.speculator.follow(span, sequence, index=index, row=first_row, kept=kept)
        if rejected and not self.cache.truncate(slot, index + kept, sequence.position(index + kept)):
            self.speculator.enabled = False
        return _progress(sequence, slot, scored + tokens)

    def _sample(self, sequence: Sequence, rows: range, draft: list[int]) -> list[Token]:
        """Sample a token from each row of logits, for as long as the draft had foreseen the token before."""
        tokens = []
        for row, drafted in zip(rows, [*draft, None], strict=False):
            token = sequence.extend(self._context.logits(row))
            if token is None:
                break
            tokens.append(token)
            if sequence.finish or token.id != drafted:
                break
        return tokens

    def _record_time(self, batch: list[Scheduled], progress: list[Progress], seconds: float) -> None:
        """Tell the speculator how long a step without prefill took."""
        drafted = tokens = 0
        for item, update in zip(batch, progress, strict=True):
            if item.scores or len(item.span.tokens) > item.span.outputs:
                return
            drafted += len(item.draft)
            tokens += len(update.tokens)
        self.speculator.record_step(drafted=drafted, tokens=tokens, depth=progress[0].read, seconds=seconds)


def _uncomputed(sequence: Sequence, slot: Slot) -> int:
    """How many of a sequence's tokens are not in the cache yet. That is 1 while it decodes."""
    return len(sequence.tokens) - len(slot.tokens)


def _schedule(sequence: Sequence, slot: Slot, count: int, draft: list[int]) -> Scheduled:
    start = len(slot.tokens)
    tokens = sequence.tokens[start : start + count]
    tokens.extend(draft)
    reaches_the_end = start + count == len(sequence.tokens)
    outputs = 1 + len(draft) if reaches_the_end else 0
    scores = sequence.scores_from(start)
    span = Span(slot.id, sequence.position(start), tokens, len(tokens) if scores else outputs)
    return Scheduled(sequence, slot, span, draft, scores)


def _slot_id(item: Scheduled) -> int:
    return item.slot.id


def _progress(sequence: Sequence, slot: Slot, tokens: list[Token]) -> Progress:
    return Progress(
        sequence.request,
        len(slot.tokens),
        sequence.cached or 0,
        tokens,
        sequence.finish,
        sequence.error,
        sequence.admitted_at,
    )
