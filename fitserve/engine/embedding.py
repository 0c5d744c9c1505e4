"""Embed inputs, as many in one ubatch as fit."""

from collections.abc import Iterator, Sequence

import numpy as np

from fitserve.engine.context import Context, Piece
from fitserve.engine.log import engine_log
from fitserve.engine.sampling import BadLogitsError
from fitserve.protocol.errors import BadInputError

# Attention runs over a whole batch, so packing costs more than it saves beyond this.
PACKED_TOKENS = 1024


def embed(context: Context, inputs: Sequence[Sequence[int]]) -> list[bytes]:
    vectors = []
    for pieces in _batches(context, inputs):
        context.clear()
        if not context.decode(pieces):
            raise engine_log.error("the cache has no room for an input")
        for piece in pieces:
            vector = context.embedding(piece.slot)
            if not np.isfinite(vector).all():
                raise BadLogitsError
            length = 1 if context.file.reranks else np.linalg.norm(vector) or 1
            vectors.append((vector / length).astype("<f4").tobytes())
    return vectors


def _batches(context: Context, inputs: Sequence[Sequence[int]]) -> Iterator[list[Piece]]:
    settings = context.settings
    pieces: list[Piece] = []
    size = 0
    for ids in inputs:
        if len(ids) > settings.context:
            raise BadInputError(f"an input has {len(ids):,} tokens, but the context is now {settings.context:,}")
        if pieces and (size + len(ids) > min(settings.context, PACKED_TOKENS) or len(pieces) == settings.parallel):
            yield pieces
            pieces, size = [], 0
        pieces.append(Piece(len(pieces), 0, ids, len(ids)))
        size += len(ids)
    if pieces:
        yield pieces
