"""How long a batch takes, and so how much of a prompt may be read while answers wait."""

from typing import Self

FAIR_STEP_SECONDS = 0.2
SMALL_BATCH = 64  # a prompt's least share; large enough that the host's weights are uploaded for it


class BatchCost:
    """A part for each token, and a fixed part where the host's weights are uploaded for every batch."""

    def __init__(self, token_seconds: float, fixed_seconds: float = 0.0) -> None:
        self._token_seconds, self._fixed_seconds = token_seconds, fixed_seconds

    @classmethod
    def from_two(cls, small_seconds: float, size: int, seconds: float) -> Self:
        """From a small batch and a larger one."""
        token_seconds = max(0.0, seconds - small_seconds) / (size - SMALL_BATCH)
        return cls(token_seconds, max(0.0, min(seconds, small_seconds - SMALL_BATCH * token_seconds)))

    def record(self, size: int, seconds: float) -> None:
        self._fixed_seconds = min(self._fixed_seconds, seconds)
        self._token_seconds = (seconds - self._fixed_seconds) / size

    def seconds(self, size: int) -> float:
        return self._fixed_seconds + size * self._token_seconds

    @property
    def fair_tokens(self) -> int:
        """A smaller batch spares the others none of the fixed part, so the tokens may take as long again."""
        allowed = max(FAIR_STEP_SECONDS - self._fixed_seconds, self._fixed_seconds)
        return max(SMALL_BATCH, int(allowed / max(self._token_seconds, 1e-9)))
