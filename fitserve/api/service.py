"""What all requests share."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any

from litestar import Request

from fitserve.api.errors import ApiError, log
from fitserve.api.metrics.registry import Metrics
from fitserve.api.options import ApiOptions
from fitserve.api.traffic_memory import TrafficMemory
from fitserve.supervisor.interface import Models

MOST_NOTICES = 100


class Service:
    def __init__(self, models: Models, options: ApiOptions) -> None:
        self.models = models
        self.options = options
        self.metrics = Metrics(models)
        self.started = int(time.time())
        self.memory = TrafficMemory(lambda: models.traffic_bounds)
        self.large_work = ThreadPoolExecutor(1)  # one at a time, for the copies that it makes on the way
        self._requests = 0
        self._said: set[str] = set()

    def say_once(self, notice: str) -> None:
        """For what an agent would cause with every request."""
        if notice not in self._said and len(self._said) < MOST_NOTICES:
            self._said.add(notice)
            log.info("%s", notice, extra={"fields": {"event": "left_out"}})

    @contextmanager
    def answering(self) -> Iterator[None]:
        if self.options.most_requests and self._requests >= self.options.most_requests():
            raise ApiError("The server has no connection to spare. Try again shortly.", status=503, code="server_busy")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    def model_label(self, name: str | None) -> str:
        """The configured id that a request's `model` leads to, or "". Labels never come from a request."""
        ids = self.models.ids
        if len(ids) == 1:
            return ids[0]
        return name if name and name in ids else self.models.aliases().get(name or "", "")


def service_of(request: Request[Any, Any, Any]) -> Service:
    service: Service = request.app.state.service
    return service


@cache
def fitserve_version() -> str:
    return version("fitserve")
