"""Prove a load by computing every shape of step, since pools grow and kernels fail only on first use.

The proof also times a batch, from which the scheduler knows how much prefill fits between two decode steps.
"""

import random
import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from fitserve.engine.batch_cost import SMALL_BATCH, BatchCost
from fitserve.engine.binding.context import Context, Span
from fitserve.engine.binding.log import engine_log
from fitserve.engine.decode.embedding import embed
from fitserve.engine.decode.sampling import check_finite
from fitserve.engine.speculative.draft_length import most_draft_tokens
from fitserve.engine.speculative.draft_model import DraftRequest
from fitserve.engine.speculative.head import Head

TOKENS_ON_A_CPU = 4
TRIAL_TOKENS = 512
MOST_SECONDS = 30
MAY_HAVE_COMPILED_AFTER = 1.0  # seconds


class Proof(NamedTuple):
    """What proving a load found out."""

    can_truncate: bool  # whether the cache can drop its last tokens, even without copies of its state
    batch_cost: BatchCost


def prove(context: Context) -> Proof:
    """Prefill a full ubatch and decode a few tokens. Raises unless that works and the output is finite."""
    settings = context.settings
    shape = context.file.shape
    full_size = min(settings.ubatch if settings.devices else TOKENS_ON_A_CPU, settings.context)
    # Where the CPU computes the host's share itself, a large ubatch would hold up the start for minutes.
    trial_size = full_size if settings.all_on_gpus(shape.layers) else min(full_size, TRIAL_TOKENS)
    cost = _measure_batch_cost(context, trial_size)
    if trial_size < full_size and cost.seconds(full_size) <= MOST_SECONDS:
        _time_prefill(context, full_size)
    if shape.embedding:
        return Proof(can_truncate=False, batch_cost=cost)

    if settings.devices and settings.parallel > 1:
        _decode_every_slot(context, draft_tokens=0)
    context.clear()
    # Single tokens run on other kernels than batches.
    for position, token in enumerate(_any_tokens(context, min(2, settings.context))):
        _decode(context, [Span(0, position, [token], 1)])
    can_truncate = not shape.recurrent and not settings.rollback and context.truncate(0, 1)
    context.clear()
    return Proof(can_truncate, cost)


def prove_drafts(context: Context) -> None:
    """Compute the step with the most outputs, for which some cards convert the whole output matrix."""
    settings = context.settings
    _decode_every_slot(context, most_draft_tokens(settings, room=settings.batch, sequences=1))
    context.clear()


def prove_head(context: Context, head: Head) -> None:
    """Prefill a prompt and draft after it. The model's workspace is new too, now that it keeps hidden states."""
    settings = context.settings
    size = min(
        settings.ubatch, settings.context - head.longest - 1, TRIAL_TOKENS if settings.devices else TOKENS_ON_A_CPU
    )
    size = max(1, size)
    tokens = array("i", _any_tokens(context, size + 1))
    prompt = Span(0, 0, tokens[:size], 1)
    _decode(context, [prompt])
    head.follow(prompt, tokens, index=0, row=0, kept=size)
    slots = settings.parallel if settings.devices else 1  # a full pass of blocks can outgrow the reserved workspace
    requests = [DraftRequest(slot, tokens, size) for slot in range(slots)]
    head.draft(requests, head.longest if head.drafts_in_one_pass else 2)
    context.clear()


def _measure_batch_cost(context: Context, size: int) -> BatchCost:
    settings = context.settings
    seconds = _time_prefill(context, size)
    has_host_weights = not settings.all_on_gpus(context.file.shape.layers)
    uploads = settings.op_offload and has_host_weights and size > SMALL_BATCH
    may_have_compiled = seconds > MAY_HAVE_COMPILED_AFTER
    if not settings.devices or not (uploads or may_have_compiled):
        return BatchCost(seconds / size)

    small_size = min(size, SMALL_BATCH)
    small_seconds = _time_prefill(context, small_size)
    if seconds / size > 2 * small_seconds / small_size:  # only compiling kernels makes a larger batch that much dearer
        seconds = _time_prefill(context, size)
    if uploads:
        return BatchCost.from_two_batches(small_seconds, size, seconds)
    return BatchCost(seconds / size)


def _time_prefill(context: Context, size: int) -> float:
    context.clear()
    tokens = _any_tokens(context, size)
    started = time.monotonic()
    if context.file.shape.embedding:
        embed(context, [tokens])
    else:
        _decode(context, [Span(0, 0, tokens, 1)])
    return time.monotonic() - started


def _decode_every_slot(context: Context, draft_tokens: int) -> None:
    """Decode a token in each slot. The first gets the draft tokens, or with a rollback as many as one may have."""
    settings = context.settings
    slots = min(settings.parallel, settings.outputs - draft_tokens, settings.context - draft_tokens)
    spans = []
    for slot in range(slots):
        share = min(draft_tokens, settings.rollback or draft_tokens)
        spans.append(Span(slot, 0, _any_tokens(context, 1 + share), 1 + share))
        draft_tokens -= share
    context.clear()
    _decode(context, spans)


def _any_tokens(context: Context, count: int) -> list[int]:
    return random.Random(0).choices(range(context.file.vocabulary.size), k=count)


def _decode(context: Context, spans: Sequence[Span]) -> None:
    if not context.decode(spans):
        raise engine_log.error("the cache has no room for one batch")
    last_row = sum(len(span.tokens) for span in spans) - 1
    check_finite(context.logits(last_row).max())
