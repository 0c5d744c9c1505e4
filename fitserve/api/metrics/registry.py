"""One app's metrics, apart from the process-wide registry."""

from prometheus_client import CollectorRegistry, disable_created_metrics, generate_latest

from fitserve.api.metrics.fit import FitCollector
from fitserve.api.metrics.traffic import Traffic
from fitserve.supervisor.interface import Models


class Metrics:
    def __init__(self, models: Models) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._models = models
        self._fit = FitCollector()
        self.registry = CollectorRegistry()
        self.registry.register(self._fit)
        self.traffic = Traffic(self.registry)

    def render(self) -> bytes:
        """From one snapshot, so that the series agree with each other."""
        self._fit.statuses = self._models.status()
        for status in self._fit.statuses:
            self.traffic.of(status.id).catch_up_on_loads(status)
        return generate_latest(self.registry)
