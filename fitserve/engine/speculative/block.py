"""Block drafts, which fill in a row of mask tokens in one pass: DFlash, DFlash2 and DSpark.

Their cache holds no tokens of their own. It is made from the inputs of some of the model's layers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fitserve.engine.binding.context import Context, Floats, Span
from fitserve.engine.binding.weights import Weights
from fitserve.engine.speculative.draft_model import DraftRequest
from fitserve.engine.speculative.head import Head
from fitserve.protocol.errors import BadInputError

KINDS = {0: "dflash", 1: "dflash2", 2: "dspark"}  # by `llama_dflash_variant`
USUAL_BLOCK = 16


class Block(NamedTuple):
    """How a draft was trained. A block is the sequence's last token, and then masks."""

    kind: str
    size: int
    mask_token: int
    first_draft_row: int  # 1 where a row predicts its own token, and 0 where it predicts the next
    is_causal: bool
    candidates: int  # in each row, among which DFlash2's selector chooses; 0 for the other kinds

    @classmethod
    def of(cls, weights: Weights) -> "Block":
        kind = KINDS.get(weights.dflash_variant)
        if kind is None:
            raise BadInputError("it is a block draft of another kind than DFlash, DFlash2 or DSpark")
        predicts_next = kind == "dspark" and weights.metadata("dflash.sample_from_anchor") in (None, "true")
        block = cls(
            kind=kind,
            size=int(weights.metadata("dflash.block_size") or USUAL_BLOCK),
            mask_token=int(weights.metadata("tokenizer.ggml.mask_token_id") or -1),
            first_draft_row=0 if predicts_next else 1,
            is_causal=weights.metadata("dflash.attention.causal") == "true",
            candidates=int(weights.metadata("dflash.selector_top_k") or 0) if kind == "dflash2" else 0,
        )
        if not 0 <= block.mask_token < weights.vocab_size:
            raise BadInputError("it names no mask token; convert it again")
        if block.longest_draft < 1:
            raise BadInputError(f"its block size of {block.size} leaves no room for a draft token")
        return block

    @property
    def longest_draft(self) -> int:
        return self.size - self.first_draft_row


class BlockDrafter(Head):
    """A loaded block draft."""

    drafts_in_one_pass = True

    def __init__(self, context: Context, model: Context, layers: Sequence[int], block: Block) -> None:
        super().__init__(context, model)
        self.name = block.kind
        self.longest = min(block.longest_draft, context.settings.outputs - block.first_draft_row)
        self._layers = layers
        self._block = block
        model.keep_layer_inputs(layers)
        context.set_causal(is_causal=block.is_causal)
        if block.candidates:
            context.keep_hidden(of_outputs_only=False)

    def _draft(self, requests: Sequence[DraftRequest], length: int) -> list[list[int]] | None:
        self._catch_up(request.slot for request in requests)
        rows = self._block.first_draft_row + length
        masks = [self._block.mask_token] * (rows - 1)
        outputs = 0 if self._block.candidates else rows  # a selector's logits need not leave the device
        blocks = [Span(request.slot, request.position, [request.tokens[-1], *masks], outputs) for request in requests]

        drafts = []
        blocks_in_a_pass = self.context.settings.outputs // rows
        for first in range(0, len(blocks), blocks_in_a_pass):
            spans = blocks[first : first + blocks_in_a_pass]
            if not self._decode(spans):
                return None
            drafts += [self._read(index * rows + self._block.first_draft_row, length) for index in range(len(spans))]
        return drafts

    def _read(self, first_row: int, length: int) -> list[int]:
        if self._block.candidates:
            lattice = self.context.hidden(first_row, length)
            return follow_selector(lattice, self._block.candidates, self._model.file.vocabulary.size)
        return [int(self.context.logits(row).argmax()) for row in range(first_row, first_row + length)]

    def _model_states(self, first_row: int, count: int) -> Floats:
        return np.hstack([self._model.layer_input(layer, first_row, count) for layer in self._layers])

    def _inputs(self, slot: int) -> tuple[Span, list[Floats]]:
        backlog = self._backlogs[slot]
        return Span(slot, backlog.start, backlog.tokens.copy(), outputs=0), backlog.states.copy()

    def _write(self, spans: Sequence[Span], states: list[Floats]) -> None:
        self._decode(spans, np.stack(states), with_tokens=False)


def follow_selector(lattice: Floats, candidates: int, vocab_size: int) -> list[int]:
    """Take from each of DFlash2's rows the candidate that scores best after the one taken before.

    A row holds its candidates' ids, and then their scores after each candidate of the row before.
    """
    draft = []
    taken = 0
    for row in lattice:
        table = row[: candidates * (1 + candidates)].reshape(-1, candidates)
        taken = int(table[1 + taken].argmax())
        token = table[0, taken]
        if not 0 <= token < vocab_size:  # a draft that computes garbage must not make the model's batch invalid
            break
        draft.append(int(token))
    return draft
