"""Turns a finished request into spans, and exports them as the OTEL_ variables say."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points, version
from itertools import pairwise

from opentelemetry import propagate
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context

from fitserve.api.finished import FinishedRequest
from fitserve.api.tracing.notes import Attribute, TraceNotes
from fitserve.fit.attempt import Attempt
from fitserve.protocol.status import StageStart
from fitserve.supervisor.interface import Models

FLUSH_SECONDS = 3  # at the stop, which a collector that is down must not hold up
OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
# Each `gen_ai.operation.name` with its routes. The conventions have no word for reranking.
OPERATIONS = {
    "chat": ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"),
    "text_completion": ("/v1/completions", "/completion", "/infill", "/api/generate"),
    "embeddings": ("/v1/embeddings", "/embedding", "/api/embed", "/api/embeddings"),
    "generate_content": ("/v1/audio/transcriptions",),
    "rerank": ("/v1/rerank", "/v2/rerank"),
}
OPERATION_OF_ROUTE = {route: operation for operation, routes in OPERATIONS.items() for route in routes}


class Tracing:
    def __init__(self, models: Models) -> None:
        """Raises `ValueError` for a variable that cannot be honoured."""
        self._models = models
        ours = Resource.create({"service.name": "fitserve", "service.version": version("fitserve")})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().split(","):
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip())))
        self._tracer = self._provider.get_tracer("fitserve", version("fitserve"))

    def close(self) -> None:
        """Send the spans that still wait."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)

    def export(self, request: FinishedRequest, notes: TraceNotes) -> None:
        now = time.time()
        epoch = now - time.monotonic()  # added to a monotonic time, it gives Unix time
        started = epoch + notes.started
        attributes = _known(_request_attributes(request, notes))
        operation, model = attributes.get("gen_ai.operation.name"), attributes.get("gen_ai.request.model", "")
        name = f"{operation} {model}".strip() if operation else f"POST {request.route}"

        caller = propagate.extract(notes.headers)
        span = self._tracer.start_span(name, caller, SpanKind.SERVER, attributes, start_time=_nanoseconds(started))
        if span.is_recording():
            if request.error:
                span.set_status(StatusCode.ERROR)
            for index, timeline in enumerate(notes.timelines):
                self._add_stages(span, index, timeline, epoch)
            for attempt in self._models.attempts_of(request.model):
                self._add_attempt(span, attempt, started, now)
        span.end(_nanoseconds(now))

    def _add_stages(self, parent: Span, index: int, timeline: Sequence[StageStart], epoch: float) -> None:
        for start, end in pairwise(timeline):
            self._add_child(parent, start.stage, epoch + start.at, epoch + end.at, {"fitserve.choice": index})

    def _add_attempt(self, parent: Span, attempt: Attempt, started: float, now: float) -> None:
        """Show a load or a crash of the model, if it fell within the request."""
        ended = now if attempt.outcome == "loading" else min(now, attempt.started + attempt.seconds)
        if ended < started:
            return
        began = max(started, attempt.started)
        cause = {"fitserve.cause": attempt.failure.cause.value} if attempt.failure else {}
        if attempt.outcome == "crashed":
            parent.add_event("crash", cause, _nanoseconds(began))
            return
        for fallback in attempt.fallbacks:
            change = {
                "fitserve.cause": fallback.cause.value,
                "fitserve.setting": fallback.setting,
                "fitserve.before": str(fallback.before),
                "fitserve.after": str(fallback.after),
            }
            parent.add_event("fallback", change, _nanoseconds(began))
        load = {"fitserve.outcome": attempt.outcome, "fitserve.context": attempt.settings.context}
        self._add_child(parent, "load", began, ended, _known(load | cause))

    def _add_child(self, parent: Span, name: str, start: float, end: float, values: Mapping[str, Attribute]) -> None:
        context = set_span_in_context(parent)
        self._tracer.start_span(name, context, attributes=values, start_time=_nanoseconds(start)).end(_nanoseconds(end))


def _exporter(name: str) -> SpanExporter:
    if name == "otlp":
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        name = OTLP_EXPORTERS.get((protocol or "http/protobuf").strip(), protocol or "")
    for found in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = found.load()()
        return exporter
    raise ValueError(f"no exporter for {name!r} is installed; install it, or send OTLP as http/protobuf")


def _request_attributes(request: FinishedRequest, notes: TraceNotes) -> dict[str, Attribute | None]:
    attributes: dict[str, Attribute | None] = {
        "http.request.method": "POST",
        "http.route": request.route,
        "http.response.status_code": request.status,
        "error.type": request.error,
        "fitserve.request_id": request.request_id,
        "fitserve.key_name": request.key_name,
    }
    if operation := OPERATION_OF_ROUTE.get(request.route):
        attributes |= {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "fitserve",
            "gen_ai.request.model": request.model or None,
            "gen_ai.usage.input_tokens": request.prompt_tokens or None,
            "gen_ai.usage.cache_read.input_tokens": request.cached_tokens or None,
            "gen_ai.usage.output_tokens": request.completion_tokens if notes.timelines else None,
            "gen_ai.response.finish_reasons": notes.finish_reasons or None,
            **notes.attributes,
        }
    return attributes


def _known(attributes: Mapping[str, Attribute | None]) -> dict[str, Attribute]:
    return {name: value for name, value in attributes.items() if value is not None}


def _nanoseconds(unix_time: float) -> int:
    return round(unix_time * 1e9)
