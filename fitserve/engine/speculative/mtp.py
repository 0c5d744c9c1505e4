"""Draft with a multi-token prediction (MTP) head, which takes each token with the hidden state of the one before.

The head keeps only what the slot itself computed. After a reused prefix it sees less, which can only cost drafts.
"""

from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from fitserve.engine.binding.context import Context, Floats, Span
from fitserve.engine.binding.devices import Devices
from fitserve.engine.binding.library import EngineError
from fitserve.engine.binding.log import engine_log
from fitserve.engine.binding.weights import ON_THE_HOST, ModelFile, Overrides, TensorInfo, Weights, block_of
from fitserve.engine.prefix_cache.prefixes import common_length
from fitserve.engine.speculative.draft_model import DraftRequest
from fitserve.fit.memory import HOST, Memory, Usage, combined
from fitserve.fit.settings import Settings
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.tokens import TokenIds

LARGEST_UBATCH = 128  # its workspace grows with the context, as the model's does
MOST_OUTPUTS_BESIDES_SLOTS = 16
LONGEST_BACKLOG = 32


class HeadFile:
    """Where a model's head is, and whether it can be used.

    `path` is a head in a file of its own, which is used if the user named it or if the model has none.
    """

    def __init__(self, model: ModelFile, path: str | None, devices: Devices, *, is_named: bool) -> None:
        self.exists = False
        self.problem = ""
        self.bytes_read = 0  # for one draft token
        self._model = model
        self._own_path = path  # None for a head in the model's file
        self._devices = devices
        self._layers = 0
        self._overrides: Overrides = {}
        try:
            with engine_log.quiet():
                if model.header.head_blocks and not is_named:
                    self._inspect(model.path)
                if self.exists:
                    self._own_path = None
                elif path:
                    self._inspect(path)
        except (EngineError, BadInputError) as error:
            self.exists = True
            self.problem = engine_log.errors() or str(error)

    def start(
        self, main: Context, weights: Weights, threads: int, stack: ExitStack, *, dry: bool = False
    ) -> tuple[Context, Memory]:
        """Make the head's context beside the model's, and return it with the memory that it adds. `stack` frees it."""
        settings = self._settings(main.settings)
        if self._own_path:
            weights = Weights(self._own_path, settings, self._devices, dry=dry, overrides=self._overrides)
            stack.callback(weights.free)
        head = Context(self._model, weights, settings, threads, head_of=main)
        stack.callback(head.free)
        usages = head.buffers(self._devices)
        if not self._own_path:  # the model has counted these weights
            usages = [replace(usage, weights=0, mapped=0) for usage in usages]
        # The engine allocates room for a batch's hidden states at the next decode, and does not report it.
        hidden_states = Usage(HOST, scratch=4 * self._model.hidden_size * main.settings.batch)
        return head, combined([*usages, hidden_states])

    def _inspect(self, path: str) -> None:
        model = self._model
        is_models_file = path == model.path
        overrides = model.without_vocabulary(model.architecture) if is_models_file else {}
        weights = Weights(path, replace(ON_THE_HOST, mtp=True), self._devices, dry=True, overrides=overrides)
        try:
            tensors = weights.tensors()
            self.exists = any("nextn." in name for name in tensors)
            self._layers = weights.blocks + 1
            self.bytes_read = self._count_bytes_read(tensors, first_block=weights.blocks - weights.head_blocks)
            if not is_models_file:
                fits = weights.vocab_size == model.vocabulary.size and weights.hidden_size == model.hidden_size
                if not (self.exists and fits):
                    raise BadInputError(f"{path} is no head for this model")
                self._overrides = model.without_vocabulary(weights.metadata("general.architecture") or "")
        finally:
            weights.free()

    def _count_bytes_read(self, tensors: dict[str, TensorInfo], first_block: int) -> int:
        """Add up the head's own blocks and an output matrix."""
        output = tensors.get("output.weight") or tensors.get("token_embd.weight")
        total = output.size if output else 0
        for name, tensor in tensors.items():
            block = block_of(name)
            if block is not None and block >= first_block:
                total += self._model.bytes_read(name, tensor)
        return total

    def _settings(self, main: Settings) -> Settings:
        ubatch = min(main.ubatch, LARGEST_UBATCH)
        draft_tokens = min(main.most_draft_tokens, MOST_OUTPUTS_BESIDES_SLOTS)
        batch = max(ubatch, main.parallel + draft_tokens)
        settings = replace(main, ubatch=ubatch, batch=batch, speculation=draft_tokens, rollback=0, moe_cache=0)
        if self._own_path and main.gpu_layers:  # it goes whole where the model's output layer is
            whole = replace(settings, gpu_layers=self._layers, cpu_moe_layers=0, cpu_ffn_layers=0)
            return replace(whole, devices=main.devices[-1:], layer_split=(self._layers,))
        return settings


@dataclass
class _Backlog:
    """What the model has computed in one slot, and the head has not. The head's cache is right up to `start`."""

    last_hidden: Floats  # of the slot's last token
    owner: TokenIds = field(default_factory=lambda: array("i"))  # the tokens of the sequence in the slot
    start: int = 0
    has_gap: bool = False  # so the head's cache is of no use
    tokens: list[int] = field(default_factory=list)
    hidden: list[Floats] = field(default_factory=list)  # for each token, that of the one before

    def end_at(self, position: int) -> None:
        """Make it end where the slot now does, which may have been rewound or have jumped ahead."""
        kept = position - self.start
        if kept != len(self.tokens):
            self.last_hidden = np.zeros_like(self.last_hidden)
        if kept > len(self.tokens):
            self.restart_at(position)
            return
        del self.tokens[max(0, kept) :]
        del self.hidden[max(0, kept) :]
        self.start = min(self.start, position)

    def clear_at(self, position: int) -> None:
        self.start = position
        self.tokens = []
        self.hidden = []

    def restart_at(self, position: int) -> None:
        self.clear_at(position)
        self.has_gap = True

    def drop_oldest(self, count: int) -> None:
        del self.tokens[:count]
        del self.hidden[:count]
        self.start += count
        self.has_gap = True


class MtpDrafter:
    """A loaded head. It follows what the model computes, and catches up when it is asked for a draft."""

    name = "mtp"

    def __init__(self, head: Context, model: Context) -> None:
        self.context = head
        self._model = model
        self._shares_cache = head.shares_cache
        hidden_size = model.file.hidden_size
        self._backlogs = [_Backlog(np.zeros(hidden_size, np.float32)) for _ in range(model.settings.parallel)]
        head.keep_hidden(of_outputs_only=True)
        self.prefill_prompts(wanted=True)

    def prefill_prompts(self, *, wanted: bool) -> None:
        """Say whether the head is to prefill prompts too. That makes its drafts better, and prefill slower."""
        self._prefills = wanted and not self._shares_cache
        self._model.keep_hidden(of_outputs_only=not self._prefills)

    def follow(self, span: Span, owner: TokenIds, *, index: int, row: int, kept: int) -> None:
        """Note the first `kept` tokens of a span, which are at `index` in `owner` and at `row` in the last batch."""
        backlog = self._backlogs[span.slot]
        if backlog.owner is not owner and common_length(backlog.owner, owner) < index:
            backlog.restart_at(span.position)
        backlog.owner = owner
        backlog.end_at(span.position)

        has_every_hidden_state = self._prefills or span.outputs == len(span.tokens)
        if self._shares_cache or not has_every_hidden_state:
            backlog.restart_at(span.position + kept)
            if span.outputs:
                backlog.last_hidden = self._model.hidden(row + kept - 1, 1)[0]
            return

        *earlier, last = self._model.hidden(row, kept)
        backlog.tokens += span.tokens[:kept]
        backlog.hidden += [backlog.last_hidden, *earlier]
        backlog.last_hidden = last.copy()
        excess = len(backlog.tokens) - LONGEST_BACKLOG
        if excess > 0 and self._prefills:
            self._catch_up(span.slot)
        elif excess > 0:
            backlog.drop_oldest(excess)

    def draft(self, requests: Sequence[DraftRequest], length: int) -> list[list[int]] | None:
        """Draft `length` tokens for each request, one for all in each pass. Returns None if the head has no room."""
        spans, hidden = self._first_pass(requests)
        drafts: list[list[int]] = [[] for _ in requests]
        for drafted in range(1, length + 1):
            if not self._decode(spans, hidden):
                return None
            last_rows = [end - 1 for end in accumulate(len(span.tokens) for span in spans)]
            ahead = 0 if self._shares_cache else drafted
            spans, hidden = [], []
            for request, draft, row in zip(requests, drafts, last_rows, strict=True):
                token = int(self.context.logits(row).argmax())
                draft.append(token)
                spans.append(Span(request.slot, request.position + ahead, [token], 1))
                hidden.append(self.context.hidden(row, 1)[0])
        return drafts

    def _first_pass(self, requests: Sequence[DraftRequest]) -> tuple[list[Span], list[Floats]]:
        """Make the batch with each sequence's last token. Short backlogs share it, and long ones go before it."""
        backlogs = [self._backlogs[request.slot] for request in requests]
        for request, backlog in zip(requests, backlogs, strict=True):
            backlog.end_at(request.position)
        fit_in_one_pass = sum(len(backlog.tokens) + 1 for backlog in backlogs) <= self.context.settings.outputs

        spans = []
        hidden = []
        for request, backlog in zip(requests, backlogs, strict=True):
            if fit_in_one_pass:
                self._truncate(request.slot)
            else:
                self._catch_up(request.slot)
            tokens = [*backlog.tokens, request.tokens[-1]]
            # All tokens are outputs, or some heads would return the wrong row.
            spans.append(Span(request.slot, backlog.start, tokens, outputs=len(tokens)))
            hidden += [*backlog.hidden, backlog.last_hidden]
            backlog.clear_at(request.position)
        return spans, hidden

    def _catch_up(self, slot: int) -> None:
        backlog = self._backlogs[slot]
        size = self.context.settings.batch
        self._truncate(slot)
        for first in range(0, len(backlog.tokens), size):
            span = Span(slot, backlog.start + first, backlog.tokens[first : first + size], outputs=0)
            self._decode([span], backlog.hidden[first : first + size])
        backlog.clear_at(backlog.start + len(backlog.tokens))

    def _truncate(self, slot: int) -> None:
        """Cut the head's cache back to where the backlog starts, which removes earlier drafts too."""
        backlog = self._backlogs[slot]
        # A shared cache is the model's, and the head writes nothing to it.
        if not self._shares_cache and (backlog.has_gap or not self.context.truncate(slot, backlog.start)):
            self.context.truncate(slot, 0)
        backlog.has_gap = False

    def _decode(self, spans: Sequence[Span], hidden: list[Floats]) -> bool:
        """Decode in the head. A full cache first loses the other slots, which may be long idle, and then these."""
        rows = np.stack(hidden)
        if self.context.decode(spans, rows):
            return True
        if self._shares_cache:
            return False
        own_slots = {span.slot for span in spans}
        other_slots = set(range(len(self._backlogs))) - own_slots
        for slots in (other_slots, own_slots):
            for slot in slots:
                self.context.truncate(slot, 0)
            if self.context.decode(spans, rows):
                return True
        return False
