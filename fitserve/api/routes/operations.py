"""Probes, status and metrics."""

from typing import Annotated, Any

from litestar import Request, Response
from msgspec import Meta, Struct

from fitserve.api.access import Steering, who_may_steer
from fitserve.api.endpoint import plain_route
from fitserve.api.errors import ApiError
from fitserve.api.service import fitserve_version, service_of
from fitserve.api.wire.memory_limits import MemoryLimits
from fitserve.protocol.status import ModelStatus, Phase

PROMETHEUS_TEXT = "text/plain; version=0.0.4"


class Probe(Struct):
    status: str


class ServerStatus(Struct):
    version: Annotated[str, Meta(description="The version of fitserve.")]
    ready: Annotated[bool, Meta(description="Whether requests will be served, as /readyz says.")]
    phase: Annotated[Phase, Meta(description="Where the server is between its start and its stop.")]
    limits: Annotated[MemoryLimits, Meta(description="The limits on memory that are in force.")]
    steering: Annotated[Steering, Meta(description="Who may steer from here: any program, the admin key, or nobody.")]
    models: Annotated[list[ModelStatus], Meta(description="Every model that the server offers.")]


@plain_route("/health", Probe, needs_key=False, also=["/v1/health"])
async def health() -> Probe:
    """200 while the server lives, whatever its models do."""
    return Probe("ok")


@plain_route("/readyz", Probe, needs_key=False)
async def readiness(request: Request[Any, Any, Any]) -> Probe:
    """200 when requests will be served, and otherwise 503."""
    if not service_of(request).models.ready:
        message = "The server is loading, stopping, or cannot load its model. /status says which."
        raise ApiError(message, status=503, code="not_ready")
    return Probe("ready")


@plain_route("/status", ServerStatus, admin_may_read=True)
async def status(request: Request[Any, Any, Any]) -> ServerStatus:
    """Each model's settings, load attempts, devices and running requests."""
    service = service_of(request)
    models, steering = service.models, who_may_steer(service.options, dict(request.scope["headers"]))
    limits = MemoryLimits.of(models.limits)
    return ServerStatus(fitserve_version(), models.ready, models.phase, limits, steering, models.status())


@plain_route("/metrics", str, needs_key=False)
async def metrics(request: Request[Any, Any, Any]) -> Response[bytes]:
    """Metrics in Prometheus' text format."""
    return Response(service_of(request).metrics.render(), media_type=PROMETHEUS_TEXT)
