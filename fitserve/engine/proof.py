"""Compute once before calling a load good, since pools grow and kernels fail only on first use."""

import time
from typing import NamedTuple

import numpy as np

from fitserve.engine.context import Context, Piece
from fitserve.engine.embedding import embed
from fitserve.engine.log import engine_log
from fitserve.engine.sampling import log_normalizer

TOKENS_ON_A_CPU = 4


class Findings(NamedTuple):
    rolls_back: bool  # whether the cache can take back its last token
    token_seconds: float  # to read one token of a prompt


def prove(context: Context) -> Findings:
    """Raises unless the output is finite."""
    settings, shape = context.settings, context.file.shape
    count = min(settings.ubatch if settings.devices else TOKENS_ON_A_CPU, settings.context)
    tokens: list[int] = np.random.default_rng(0).integers(context.file.vocabulary.size, size=count).tolist()
    if shape.embedding:
        embed(context, [tokens])
        return Findings(rolls_back=False, token_seconds=0)
    tokens = tokens[: max(1, settings.context - 1)]
    started = time.monotonic()
    # Batches and single tokens run on different kernels.
    for piece in (Piece(0, 0, tokens, 1), Piece(0, len(tokens), tokens[:1], 1)):
        if not context.decode([piece]):
            raise engine_log.error("the cache has no room for one batch")
        log_normalizer(context.logits(len(piece.tokens) - 1))
    token_seconds = (time.monotonic() - started) / (len(tokens) + 1)
    rolls_back = not shape.recurrent and context.cut(0, len(tokens))
    context.clear()
    return Findings(rolls_back, token_seconds)
