"""What all heads share. A head drafts from the model's own hidden states: an MTP head, EAGLE3, or a block draft.

It keeps only what the slot itself computed. After a reused prefix it sees less, which can only cost drafts.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fitserve.engine.binding.context import Context, Floats, Span
from fitserve.engine.prefix_cache.prefixes import common_length
from fitserve.engine.speculative.draft_length import LONGEST_MODEL_DRAFT
from fitserve.engine.speculative.draft_model import DraftRequest
from fitserve.protocol.tokens import TokenIds

LONGEST_BACKLOG = 32


@dataclass
class Backlog:
    """What the model has computed in one slot, and the head has not. The head's cache is right up to `start`."""

    owner: TokenIds = field(default_factory=lambda: array("i"))  # the tokens of the sequence in the slot
    start: int = 0
    has_gap: bool = False  # so the head's cache is of no use
    tokens: list[int] = field(default_factory=list)
    states: list[Floats] = field(default_factory=list)  # the model's, for each token
    state_before: Floats | None = None  # of the token before `start`, if that is known

    def end_at(self, position: int, owner: TokenIds, index: int) -> None:
        """Make it end where the slot now does, at `index` in `owner`. That may have been rewound, or jumped ahead."""
        is_other_text = self.owner is not owner and common_length(self.owner, owner) < index
        self.owner = owner
        kept = position - self.start
        if is_other_text or kept > len(self.tokens):
            self.restart_at(position)
        elif kept < 0:
            self._clear_at(position)
        else:
            del self.tokens[kept:]
            del self.states[kept:]

    def restart_at(self, position: int) -> None:
        self._clear_at(position)
        self.has_gap = True

    def drop_oldest(self, count: int) -> None:
        self._advance(count)
        self.has_gap = True

    def mark_caught_up(self) -> None:
        self._advance(len(self.tokens))

    def _advance(self, count: int) -> None:
        if count:
            self.state_before = self.states[count - 1].copy()  # or it would keep a whole batch's rows alive
            del self.tokens[:count]
            del self.states[:count]
            self.start += count

    def _clear_at(self, position: int) -> None:
        self.start = position
        self.tokens = []
        self.states = []
        self.state_before = None


class Head(ABC):
    """A loaded head. It follows what the model computes, and catches up when it is asked for a draft."""

    name: str  # as a source of drafts
    longest = LONGEST_MODEL_DRAFT
    drafts_in_one_pass = False

    def __init__(self, context: Context, model: Context) -> None:
        self.context = context
        self._model = model
        self._backlogs = [Backlog() for _ in range(model.settings.parallel)]
        self._prefills = True

    def prefill_prompts(self, *, wanted: bool) -> None:
        """Say whether the head is to prefill prompts too. That makes its drafts better, and prefill slower."""
        self._prefills = wanted

    def follow(self, span: Span, owner: TokenIds, *, index: int, row: int, kept: int) -> None:
        """Note the first `kept` tokens of a span, which are at `index` in `owner` and at `row` in the last batch."""
        backlog = self._backlogs[span.slot]
        backlog.end_at(span.position, owner, index)
        self._add_to_backlog(backlog, span, row, kept)
        excess = len(backlog.tokens) - LONGEST_BACKLOG
        if excess > 0 and self._prefills:
            self._catch_up([span.slot])
            self.context.synchronize()  # a GPU's failure must show now, or the model would be blamed for it
        elif excess > 0:
            backlog.drop_oldest(excess)

    def draft(self, requests: Sequence[DraftRequest], length: int) -> list[list[int]] | None:
        """Draft up to `length` tokens for each request. Returns None if the head has no room."""
        for request in requests:
            self._backlogs[request.slot].end_at(request.position, request.tokens, len(request.tokens) - 1)
        return self._draft(requests, length)

    @abstractmethod
    def _draft(self, requests: Sequence[DraftRequest], length: int) -> list[list[int]] | None: ...

    @abstractmethod
    def _model_states(self, first_row: int, count: int) -> Floats:
        """Copy what the head reads of neighbouring tokens in the model's last batch."""

    @abstractmethod
    def _inputs(self, slot: int) -> tuple[Span, list[Floats]]:
        """A slot's backlog as the head takes it: a span without outputs, and a state for each of its tokens."""

    @abstractmethod
    def _write(self, spans: Sequence[Span], states: list[Floats]) -> None:
        """Put one batch of such inputs into the head's cache."""

    def _add_to_backlog(self, backlog: Backlog, span: Span, row: int, kept: int) -> None:
        skipped = 0 if self._prefills else max(0, kept - LONGEST_BACKLOG)
        if skipped:
            backlog.restart_at(span.position + skipped)
        backlog.tokens += span.tokens[skipped:kept]
        backlog.states.extend(self._model_states(row + skipped, kept - skipped))

    def _catch_up(self, slots: Iterable[int]) -> None:
        """Write these slots' backlogs into the head's cache, in as few batches as hold them."""
        size = self.context.settings.batch
        spans: list[Span] = []
        states: list[Floats] = []
        for slot in slots:
            self._truncate(slot)
            whole, its_states = self._inputs(slot)
            self._backlogs[slot].mark_caught_up()
            for first in range(0, len(its_states), size):
                tokens = whole.tokens[first : first + size]
                if len(states) + len(tokens) > size:
                    self._write(spans, states)
                    spans, states = [], []
                spans.append(Span(slot, whole.position + first, tokens, outputs=0))
                states += its_states[first : first + size]
        if spans:
            self._write(spans, states)

    def _truncate(self, slot: int) -> None:
        """Cut the head's cache back to where the backlog starts, which removes earlier drafts too."""
        backlog = self._backlogs[slot]
        is_short = self.context.last_position(slot) < backlog.start - 1  # as after a batch that found no room
        if backlog.has_gap or is_short or not self.context.truncate(slot, backlog.start):
            self.context.truncate(slot, 0)
        backlog.has_gap = False

    def _decode(self, spans: Sequence[Span], rows: Floats | None = None, *, with_tokens: bool = True) -> bool:
        """Decode in the head. A full cache first loses the other slots, which may be long idle, and then these."""
        if self.context.decode(spans, rows, with_tokens=with_tokens):
            return True
        own_slots = {span.slot for span in spans}
        other_slots = set(range(len(self._backlogs))) - own_slots
        for slots in (other_slots, own_slots):
            for slot in slots:
                self._forget(slot)
            if self.context.decode(spans, rows, with_tokens=with_tokens):
                return True
        return False

    def _forget(self, slot: int) -> None:
        self.context.truncate(slot, 0)
