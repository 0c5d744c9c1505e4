"""Starts tracing if OpenTelemetry's variables ask for it."""

import os
from typing import TYPE_CHECKING

from fitserve.api.errors import log
from fitserve.supervisor.interface import Models

if TYPE_CHECKING:
    from fitserve.api.tracing.spans import Tracing

SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


def start_tracing(models: Models) -> "Tracing | None":
    """A problem is only a warning, since a cluster may set these variables for every pod."""
    if not any(map(_variable, SWITCHES)):
        return None
    if _variable("OTEL_TRACES_EXPORTER") == "none" or _variable("OTEL_SDK_DISABLED") == "true":
        return None
    try:
        from fitserve.api.tracing.spans import Tracing

        return Tracing(models)
    except ImportError as error:
        log.warning("tracing is off: %s; run `pip install 'fitserve[tracing]'`", error)
    except (ValueError, RuntimeError) as error:
        log.warning("tracing is off: %s; check the OTEL_ variables", error)
    return None


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
