"""Continuous batching: each step decodes one batch that mixes answers with pieces of prompts."""

import time
from typing import TYPE_CHECKING, NamedTuple

from fitserve.engine.admission import Admission
from fitserve.engine.batch_cost import SMALL_BATCH
from fitserve.engine.context import Context, Piece
from fitserve.engine.findings import Findings
from fitserve.engine.guessing.guesser import Guesser
from fitserve.engine.log import engine_log
from fitserve.engine.reuse.prefixes import Slot
from fitserve.engine.reuse.shared_cache import SharedCache
from fitserve.engine.sequence import Sequence
from fitserve.protocol.messages import Progress
from fitserve.protocol.tokens import Token

if TYPE_CHECKING:
    from fitserve.engine.pictures import Projector


class Entry(NamedTuple):
    sequence: Sequence
    slot: Slot
    piece: Piece
    guess: list[int]


class Scheduler:
    def __init__(self, context: Context, findings: Findings, *, projector: "Projector | None") -> None:
        self._context, self._projector = context, projector
        self.cache = SharedCache(context, findings)
        self.requests = Admission(self.cache)
        self._batch_size = context.largest_batch
        # A recurrent model gives pieces of unequal length ubatches of their own, which a window cannot bear.
        self._splits_a_window = bool(context.file.window) and context.file.shape.recurrent
        self.guesser = Guesser(context, enabled=findings.rolls_back or context.rollback > 0)
        self._narrowed = 0  # how often the batch was halved for lack of room
        self._tiles_turn = False

    @property
    def busy(self) -> bool:
        return bool(self.requests.running or self.requests.waiting)

    @property
    def only_writing(self) -> bool:
        """Whether the next step will be as quick as any."""
        running = self.requests.running
        joins = self.requests.waiting and len(running) < len(self.cache.slots)
        return bool(running) and not joins and all(_unread(*entry) == 1 for entry in running.items())

    def step(self) -> list[Progress]:
        if self.requests.waiting:
            self.requests.admit()
        started, batch = time.perf_counter(), self._pick()
        if not batch:
            return self._read_tile()
        if not self._decode(batch):
            return []
        progress = self._advance(batch)
        if all(len(piece.tokens) == piece.outputs for _, _, piece, _ in batch):
            guessed, tokens = sum(len(each.guess) for each in batch), sum(len(each.tokens) for each in progress)
            seconds = time.perf_counter() - started
            self.guesser.note_step(guessed=guessed, tokens=tokens, depth=progress[0].read, seconds=seconds)
        return progress

    def _pick(self) -> list[Entry]:
        running = self.requests.running
        # A tile of a picture cannot share a decode with text, so the two take turns.
        self._tiles_turn = self._projector is not None and not self._tiles_turn
        if self._tiles_turn and any(len(slot.tokens) in sequence.tiles for sequence, slot in running.items()):
            return []
        writing = [entry for entry in running.items() if _unread(*entry) == 1]
        room = self._batch_size >> self._narrowed or 1
        guesses = self.guesser.guess(writing[:room], room if len(running) == 1 or not self._splits_a_window else 0)
        batch = [_entry(*entry, 1, guess) for entry, guess in zip(writing, guesses, strict=False)]
        room -= sum(len(entry.piece.tokens) for entry in batch)
        if len(writing) < len(running):
            self.guesser.before_a_prompt()
            reading = [entry for entry in running.items() if _unread(*entry) > 1]
            fair = self.cache.batch_cost.fair_tokens
            if writing and any(_unread(*entry) > fair for entry in reading):
                room = min(room, fair)
            elif writing:  # short prompts that came together are better read together
                room = min(room, 2 * fair)
            # The oldest always advances, but short prompts go first so that they need not wait for a long one.
            oldest = reading[0][0]
            reading.sort(key=lambda entry: (_unread(*entry) >= room, entry[0] is not oldest))
            for sequence, slot in reading[:1] if self._splits_a_window else reading:
                read = len(slot.tokens)
                if room > 0 and read not in sequence.tiles:
                    count = min(room, sequence.next_stop(read) - read)
                    batch.append(_entry(sequence, slot, count, []))
                    room -= count
        return sorted(batch, key=lambda entry: (_unread(entry.sequence, entry.slot) > 1, entry.slot.id))

    def _decode(self, batch: list[Entry]) -> bool:
        size = sum(len(entry.piece.tokens) for entry in batch)
        started = time.monotonic()
        if not (self.cache.make_room(size) and self._context.decode([entry.piece for entry in batch])):
            self._find_room()
            return False
        self._narrowed = 0
        if size >= SMALL_BATCH:
            self._context.synchronize()
            self.cache.batch_cost.record(size, time.monotonic() - started)
        return True

    def _find_room(self) -> None:
        if self.cache.evict_idle():
            return
        if self.requests.set_aside_newest():
            self.cache.evict_idle()
            return
        if self._batch_size >> self._narrowed <= 1:
            raise engine_log.error("the cache has no room for a single token")
        self._narrowed += 1

    def _advance(self, batch: list[Entry]) -> list[Progress]:
        progress, end = [], 0
        for sequence, slot, piece, guess in batch:
            index, row, end = len(slot.tokens), end, end + len(piece.tokens)
            slot.tokens.extend(piece.tokens)
            tokens = self._sample(sequence, range(end - piece.outputs, end), guess)
            wrong = len(guess) - self.guesser.settle(sequence, guess, [token.id for token in tokens])
            if self.guesser.head:
                self.guesser.head.follow(piece, sequence.tokens, index=index, row=row, kept=len(piece.tokens) - wrong)
            if wrong:
                length = len(slot.tokens) - wrong
                self.guesser.enabled &= self.cache.cut(slot, length, sequence.position(length))
            progress.append(self._progress(sequence, slot, tokens))
        for sequence, slot, _, _ in batch:  # only now, as saving a state may disturb the logits
            if len(slot.tokens) in sequence.checkpoints_due:
                sequence.checkpoints_due.discard(len(slot.tokens))
                self.cache.checkpoint(slot)
            if sequence.finish:
                self.requests.remove(sequence)
        return progress

    def _sample(self, sequence: Sequence, rows: range, guess: list[int]) -> list[Token]:
        tokens = []
        for row, guessed in zip(rows, [*guess, None], strict=False):
            if token := sequence.extend(self._context.logits(row)):
                tokens.append(token)
            if token is None or sequence.finish or token.id != guessed:
                break
        return tokens

    def _read_tile(self) -> list[Progress]:
        for sequence, slot in self.requests.running.items():
            if self._projector and (tile := sequence.tiles.get(len(slot.tokens))):
                if not self.cache.make_room(tile.cells):
                    self._find_room()
                    return []
                self._projector.read(tile, self._context, slot.id, sequence.position(len(slot.tokens)))
                slot.tokens.extend(tile.ids)
                return [self._progress(sequence, slot, [])]
        return []

    @staticmethod
    def _progress(sequence: Sequence, slot: Slot, tokens: list[Token]) -> Progress:
        cached = sequence.cached or 0
        return Progress(sequence.request, len(slot.tokens), cached, tokens, sequence.finish, sequence.error)


def _unread(sequence: Sequence, slot: Slot) -> int:
    return len(sequence.tokens) - len(slot.tokens)


def _entry(sequence: Sequence, slot: Slot, count: int, guess: list[int]) -> Entry:
    start = len(slot.tokens)
    tokens = sequence.tokens[start : start + count]
    tokens.extend(guess)
    outputs = 1 + len(guess) if start + count == len(sequence.tokens) else 0
    return Entry(sequence, slot, Piece(slot.id, sequence.position(start), tokens, outputs), guess)
