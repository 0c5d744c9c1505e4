"""What all requests share."""

import asyncio
import time
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

from litestar import Request

from fitserve.api.metrics.registry import Metrics
from fitserve.chat import ChatTemplate
from fitserve.messages import ModelInfo
from fitserve.supervisor.serving import Models, ServedModel


class Service:
    def __init__(self, models: Models) -> None:
        self.models = models
        self.metrics = Metrics(models)
        self.started = int(time.time())
        self._templates: dict[str, tuple[ModelInfo, ChatTemplate]] = {}

    async def template(self, model: ServedModel) -> ChatTemplate:
        info, known = model.info, self._templates.get(model.id)
        if known is None or known[0] != info:  # a reload may have found another file
            known = self._templates[model.id] = info, await asyncio.to_thread(ChatTemplate, info)
        return known[1]

    def model_label(self, name: str | None) -> str:
        """The configured id that a request's `model` leads to, or "". Labels never come from a request."""
        if len(self._ids) == 1:
            return self._ids[0]
        return name if name in self._ids else self.models.aliases().get(name or "", "")

    @cached_property
    def _ids(self) -> list[str]:
        return [status.id for status in self.models.status()]


def service_of(request: Request[Any, Any, Any]) -> Service:
    service: Service = request.app.state.service
    return service


@cache
def fitserve_version() -> str:
    return version("fitserve")
