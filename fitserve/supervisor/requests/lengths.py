"""How long a model's recent requests were. That tells which conversations may go on."""

import time


class RecentLengths:
    def __init__(self) -> None:
        self._seen: list[tuple[float, int]] = []  # when, and how many tokens; a later one is always shorter

    def note(self, tokens: int) -> None:
        while self._seen and self._seen[-1][1] <= tokens:
            self._seen.pop()
        self._seen.append((time.monotonic(), tokens))

    def longest(self, seconds: float) -> int:
        """Of the requests in the last so many seconds."""
        since = time.monotonic() - seconds
        return next((tokens for seen, tokens in self._seen if seen >= since), 0)
