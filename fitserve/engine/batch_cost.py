"""How long a batch takes, and so how much may be prefilled while answers wait."""

from typing import Self

FAIR_STEP_SECONDS = 0.2  # how long prefill may hold up the answers that are decoding
SMALL_BATCH = 64  # a prompt's least share of a step; large enough that the host's weights are uploaded for it


class BatchCost:
    """A batch's time: a part for each token, and a fixed part where the host's weights are uploaded."""

    def __init__(self, token_seconds: float, fixed_seconds: float = 0.0) -> None:
        self._token_seconds = token_seconds
        self._fixed_seconds = fixed_seconds

    @classmethod
    def from_two_batches(cls, small_seconds: float, size: int, seconds: float) -> Self:
        """Tell the two parts apart, from the times of a `SMALL_BATCH` and of a larger one."""
        token_seconds = max(0.0, seconds - small_seconds) / (size - SMALL_BATCH)
        fixed_seconds = small_seconds - SMALL_BATCH * token_seconds
        return cls(token_seconds, max(0.0, min(seconds, fixed_seconds)))

    def record(self, size: int, seconds: float) -> None:
        self._fixed_seconds = min(self._fixed_seconds, seconds)
        self._token_seconds = (seconds - self._fixed_seconds) / size

    def seconds(self, size: int) -> float:
        return self._fixed_seconds + size * self._token_seconds

    @property
    def fair_tokens(self) -> int:
        """How many tokens a step may prefill while answers wait for it."""
        # A smaller batch spares them none of the fixed part, so the tokens may take as long again.
        allowed = max(FAIR_STEP_SECONDS - self._fixed_seconds, self._fixed_seconds)
        return max(SMALL_BATCH, int(allowed / max(self._token_seconds, 1e-9)))
