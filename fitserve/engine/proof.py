"""Compute every shape of step before calling a load good, since pools grow and kernels fail only on first use."""

import time
from array import array
from collections.abc import Sequence

import numpy as np

from fitserve.engine.batch_cost import SMALL_BATCH, BatchCost
from fitserve.engine.context import Context, Piece
from fitserve.engine.embedding import embed
from fitserve.engine.findings import Findings
from fitserve.engine.guessing.guesser import most_guesses
from fitserve.engine.guessing.head import HeadGuesser
from fitserve.engine.guessing.source import Ask
from fitserve.engine.log import engine_log
from fitserve.engine.sampling import log_normalizer

TOKENS_ON_A_CPU = 4
TRIAL_TOKENS = 512
MOST_SECONDS = 30
MAY_HAVE_COMPILED_AFTER = 1.0


def prove(context: Context) -> Findings:
    """Raises unless the output is finite."""
    settings, shape = context.settings, context.file.shape
    count = min(settings.ubatch if settings.devices else TOKENS_ON_A_CPU, settings.context)
    # Where the CPU computes the host's share itself, a large ubatch would hold up the start for minutes.
    trial = count if settings.all_on_gpus(shape.layers) else min(count, TRIAL_TOKENS)
    cost = _batch_cost(context, trial)
    if trial < count and cost.seconds(count) <= MOST_SECONDS:
        _read(context, count)
    if shape.embedding:
        return Findings(rolls_back=False, batch_cost=cost)
    if settings.devices and settings.parallel > 1:
        _write(context, guesses=0)
    context.clear()
    # Single tokens run on other kernels than batches.
    for position, token in enumerate(_tokens(context, min(2, settings.context))):
        _decode(context, [Piece(0, position, [token], 1)])
    rolls_back = not (shape.recurrent or settings.rollback) and context.cut(0, 1)
    context.clear()
    return Findings(rolls_back, cost)


def prove_guesses(context: Context) -> None:
    """The step with the most outputs, for which some cards convert the whole output matrix."""
    settings = context.settings
    _write(context, most_guesses(settings, room=settings.batch, writing=1))
    context.clear()


def prove_head(context: Context, head: HeadGuesser) -> None:
    """A prompt, and guesses after it. The model's workspace is new too, now that it keeps hidden rows."""
    settings = context.settings
    count = min(settings.ubatch, settings.context - 4, TRIAL_TOKENS if settings.devices else TOKENS_ON_A_CPU)
    tokens = array("i", _tokens(context, max(1, count) + 1))
    _decode(context, [piece := Piece(0, 0, tokens[:-1], 1)])
    head.follow(piece, tokens, index=0, row=0, kept=len(piece.tokens))
    head.guess([Ask(0, tokens, len(piece.tokens))], 2)
    context.clear()


def _batch_cost(context: Context, count: int) -> BatchCost:
    settings, seconds = context.settings, _read(context, count)
    uploads = settings.op_offload and not settings.all_on_gpus(context.file.shape.layers) and count > SMALL_BATCH
    if not settings.devices or not (uploads or seconds > MAY_HAVE_COMPILED_AFTER):
        return BatchCost(seconds / count)
    small = min(count, SMALL_BATCH)
    small_seconds = _read(context, small)
    if seconds / count > 2 * small_seconds / small:  # a larger batch is never that much dearer: kernels were compiled
        seconds = _read(context, count)
    return BatchCost.from_two(small_seconds, count, seconds) if uploads else BatchCost(seconds / count)


def _read(context: Context, count: int) -> float:
    """A prompt, and the seconds that it took."""
    context.clear()
    tokens, started = _tokens(context, count), time.monotonic()
    if context.file.shape.embedding:
        embed(context, [tokens])
    else:
        _decode(context, [Piece(0, 0, tokens, 1)])
    return time.monotonic() - started


def _write(context: Context, guesses: int) -> None:
    """A token for every slot, and guesses for the first; with a rollback, for as many as may have them."""
    settings, pieces = context.settings, []
    context.clear()
    for slot in range(min(settings.parallel, settings.outputs - guesses, settings.context - guesses)):
        own = min(guesses, settings.rollback or guesses)
        pieces.append(Piece(slot, 0, _tokens(context, 1 + own), 1 + own))
        guesses -= own
    _decode(context, pieces)


def _tokens(context: Context, count: int) -> list[int]:
    tokens: list[int] = np.random.default_rng(0).integers(context.file.vocabulary.size, size=count).tolist()
    return tokens


def _decode(context: Context, pieces: Sequence[Piece]) -> None:
    if not context.decode(pieces):
        raise engine_log.error("the cache has no room for one batch")
    log_normalizer(context.logits(sum(len(piece.tokens) for piece in pieces) - 1))
