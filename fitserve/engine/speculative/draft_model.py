"""Draft with a smaller model of the same family."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fitserve.engine.binding.context import Context, Span
from fitserve.engine.binding.weights import ModelFile
from fitserve.engine.prefix_cache.prefixes import common_length
from fitserve.engine.speculative.draft_length import LONGEST_MODEL_DRAFT
from fitserve.fit.planner.estimates import proportional
from fitserve.fit.settings import Settings
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.tokens import TokenIds

CONFIDENT = 0.6  # a draft ends at a token that is less likely
SIZES_MAY_DIFFER_BY = 128  # models of one family pad their vocabularies differently
LARGEST_UBATCH = 512


class DraftRequest(NamedTuple):
    """One sequence for which a draft model or a head is asked to draft."""

    slot: int
    tokens: TokenIds  # the last is yet to be decoded
    position: int  # of that one
    scope: str | None = ""  # as in `PrefixMetadata`


def check_draft_model(main: ModelFile, draft: ModelFile) -> None:
    """Refuse a model that cannot draft for the main one."""
    ours, theirs = main.vocabulary, draft.vocabulary
    advice = "name a smaller model of the same family as the draft"
    if draft.shape.recurrent or draft.shape.embedding:
        raise BadInputError(f"the draft model {draft.path} cannot take back a rejected draft token; {advice}")
    if abs(ours.size - theirs.size) > SIZES_MAY_DIFFER_BY:
        raise BadInputError(f"the draft model's vocabulary has {theirs.size:,} tokens, not {ours.size:,}; {advice}")
    for token in range(min(ours.size, theirs.size)):
        if ours.read_piece(token) != theirs.read_piece(token) and token not in ours.control_ids:
            raise BadInputError(f"the draft model's vocabulary differs from the model's at token {token}; {advice}")


def draft_model_settings(draft: ModelFile, main: Settings) -> Settings:
    """Put a draft model whole on the main model's devices, since it is worth having only where it is fast."""
    layers = draft.shape.layers if main.gpu_layers else 0
    ubatch = min(main.ubatch, LARGEST_UBATCH)
    return Settings(
        context=main.context,
        ubatch=ubatch,
        batch=max(ubatch, main.parallel),
        gpu_layers=layers,
        kv_type=main.kv_type,
        parallel=main.parallel,
        flash_attn=main.flash_attn,
        load_mode=main.load_mode,
        devices=main.devices if layers else (),
        layer_split=proportional(layers, main.layer_split) if layers else (),
        pipeline=main.pipeline,
        repack=main.repack,
    )


class ModelDrafter:
    """A loaded draft model, which mirrors each slot of the main model in a slot of its own."""

    name = "draft"
    longest = LONGEST_MODEL_DRAFT
    drafts_in_one_pass = False

    def __init__(self, context: Context, main_vocab_size: int) -> None:
        self._context = context
        self._vocab_size = min(context.file.vocabulary.size, main_vocab_size)
        self._cached: list[TokenIds] = [array("i") for _ in range(context.settings.parallel)]
        self._last_requests: dict[int, DraftRequest] = {}

    def draft(self, requests: Sequence[DraftRequest], length: int) -> list[list[int]] | None:
        """Draft up to `length` tokens for each request. Returns None while it is only catching up with prompts."""
        for request in requests:
            self._forget_other_scope(request)
        drafts = [self._draft_one(request.slot, request.tokens, length) for request in requests]
        self._context.synchronize()  # a GPU's failure must show now, or the model would be blamed for it
        has_caught_up = any(len(self._cached[request.slot]) >= len(request.tokens) for request in requests)
        return drafts if has_caught_up else None

    def _forget_other_scope(self, request: DraftRequest) -> None:
        """Drop what the slot holds of another scope's prompt, which catching up sooner would tell of."""
        last = self._last_requests.get(request.slot, request)
        self._last_requests[request.slot] = request
        is_new_sequence = last.tokens is not request.tokens
        if is_new_sequence and (request.scope is None or request.scope != last.scope):
            del self._cached[request.slot][:]

    def _draft_one(self, slot: int, tokens: TokenIds, length: int) -> list[int]:
        context = self._context
        cached = self._cached[slot]
        keep = min(common_length(cached, tokens), len(tokens) - 1)
        if context.file.window and len(cached) - keep > LONGEST_MODEL_DRAFT:  # the window has moved on
            keep = 0
        if not context.truncate(slot, keep):
            self._clear()
            return []
        del cached[keep:]

        # A long prompt is caught up with one batch in each step, so that nobody waits for all of it.
        pending = tokens[keep : keep + context.largest_batch].tolist()
        draft: list[int] = []
        while len(draft) < length and min(pending) >= 0 and max(pending) < self._vocab_size:
            if not context.decode([Span(slot, len(cached), pending, 1)]):
                self._clear()
                return []
            cached.extend(pending)
            if len(cached) < len(tokens):
                break
            token = self._confident_token(row=len(pending) - 1)
            if token is None:
                break
            draft.append(token)
            pending = [token]
        return draft

    def _confident_token(self, row: int) -> int | None:
        logits = self._context.logits(row)[: self._vocab_size]
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            return None
        probability = 1 / np.exp(logits - logits[token]).sum(dtype=np.float64)
        return token if probability >= CONFIDENT else None

    def _clear(self) -> None:
        self._context.clear()
        for cached in self._cached:
            del cached[:]
