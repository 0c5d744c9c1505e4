"""Embed inputs, as many in one ubatch as fit."""

from collections.abc import Iterator, Sequence

import numpy as np

from fitserve.engine.binding.context import Context, Span
from fitserve.engine.binding.log import engine_log
from fitserve.engine.decode.sampling import BadLogitsError
from fitserve.fit.settings import Settings
from fitserve.protocol.errors import BadInputError

# Attention runs over a whole batch, so packing costs more than it saves beyond this.
PACKED_TOKENS = 1024


def embed(context: Context, inputs: Sequence[Sequence[int]]) -> list[bytes]:
    """Compute each input's vector of unit length, or a reranker's score, as little-endian float32."""
    vectors = []
    for spans in _batches(context.settings, inputs):
        context.clear()
        if not context.decode(spans):
            raise engine_log.error("the cache has no room for an input")
        for span in spans:
            vector = context.embedding(span.slot)
            if not np.isfinite(vector).all():
                raise BadLogitsError
            if not context.file.reranks:
                vector /= np.linalg.norm(vector) or 1
            vectors.append(vector.astype("<f4").tobytes())
    return vectors


def _batches(settings: Settings, inputs: Sequence[Sequence[int]]) -> Iterator[list[Span]]:
    most_tokens = min(settings.context, PACKED_TOKENS)
    spans: list[Span] = []
    size = 0
    for ids in inputs:
        if len(ids) > settings.context:
            raise BadInputError(f"an input has {len(ids):,} tokens, but the context is now {settings.context:,}")
        is_full = size + len(ids) > most_tokens or len(spans) == settings.parallel
        if spans and is_full:
            yield spans
            spans = []
            size = 0
        spans.append(Span(slot=len(spans), position=0, tokens=ids, outputs=len(ids)))
        size += len(ids)
    if spans:
        yield spans
