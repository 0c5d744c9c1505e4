"""Compute once before calling a load good, since pools grow and kernels fail only on first use."""

import numpy as np

from fitserve.engine.context import Context, Piece
from fitserve.engine.embedding import embed
from fitserve.engine.log import engine_log
from fitserve.engine.sampling import log_normalizer

TOKENS_ON_A_CPU = 4


def prove(context: Context) -> bool:
    """Raises unless the output is finite. Returns whether the cache can take back its last token."""
    settings, shape = context.settings, context.file.shape
    count = min(settings.ubatch if settings.devices else TOKENS_ON_A_CPU, settings.context)
    tokens: list[int] = np.random.default_rng(0).integers(context.file.vocabulary.size, size=count).tolist()
    if shape.embedding:
        embed(context, [tokens])
        return False
    tokens = tokens[: max(1, settings.context - 1)]
    # Batches and single tokens run on different kernels.
    for piece in (Piece(0, 0, tokens, 1), Piece(0, len(tokens), tokens[:1], 1)):
        if not context.decode([piece]):
            raise engine_log.error("the cache has no room for one batch")
        log_normalizer(context.logits(len(piece.tokens) - 1))
    rolls_back = not shape.recurrent and context.cut(0, len(tokens))
    context.clear()
    return rolls_back
