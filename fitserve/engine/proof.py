"""Compute once before calling a load good, since pools grow and kernels fail only on first use."""

import time
from typing import NamedTuple

import numpy as np

from fitserve.engine.context import Context, Piece
from fitserve.engine.embedding import embed
from fitserve.engine.log import engine_log
from fitserve.engine.sampling import log_normalizer

TOKENS_ON_A_CPU = 4
TRIAL_TOKENS = 512
MOST_SECONDS = 30


class Findings(NamedTuple):
    rolls_back: bool  # whether the cache can take back its last token
    token_seconds: float  # to read one token of a prompt


def prove(context: Context) -> Findings:
    """Raises unless the output is finite."""
    settings = context.settings
    count = min(settings.ubatch if settings.devices else TOKENS_ON_A_CPU, settings.context)
    if count > TRIAL_TOKENS and not settings.all_on_gpus(context.file.shape.layers):
        # Where the CPU computes the host's share itself, a large ubatch would hold up the start for minutes.
        findings = _compute(context, TRIAL_TOKENS)
        if findings.token_seconds * count > MOST_SECONDS:
            return findings
    return _compute(context, count)


def _compute(context: Context, count: int) -> Findings:
    shape = context.file.shape
    tokens: list[int] = np.random.default_rng(0).integers(context.file.vocabulary.size, size=count).tolist()
    started = time.monotonic()
    if shape.embedding:
        embed(context, [tokens])
        return Findings(rolls_back=False, token_seconds=(time.monotonic() - started) / count)
    tokens = tokens[: max(1, context.settings.context - 1)]
    # Batches and single tokens run on different kernels.
    for piece in (Piece(0, 0, tokens, 1), Piece(0, len(tokens), tokens[:1], 1)):
        if not context.decode([piece]):
            raise engine_log.error("the cache has no room for one batch")
        log_normalizer(context.logits(len(piece.tokens) - 1))
    token_seconds = (time.monotonic() - started) / (len(tokens) + 1)
    rolls_back = not shape.recurrent and context.cut(0, len(tokens))
    context.clear()
    return Findings(rolls_back, token_seconds)
