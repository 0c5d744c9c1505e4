"""The operator's routes: probes, status and metrics, and those that load models, change limits and reload.

The manual calls the last of these steering. `http/access.py` decides who may use them.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

from litestar import Response
from litestar.handlers import HTTPRouteHandler
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict

from fitserve.api import limits
from fitserve.api.errors import ApiError, ErrorBody, as_api_error, log
from fitserve.api.http.access import Access, AdminAccess, admin_access, has_admin_key
from fitserve.api.http.body import decode_body, decoded_size, read_body
from fitserve.api.http.request import request_id_of
from fitserve.api.http.routes import RouteSpec, get_route
from fitserve.api.metrics import render_pod_load
from fitserve.api.state import HttpRequest, fitserve_version, server_of
from fitserve.fit.budget import Limits
from fitserve.fit.device_amounts import DeviceAmounts, device_amounts_text, parse_device_amounts
from fitserve.fit.sizes import parse_amount
from fitserve.protocol.errors import UnknownModelError
from fitserve.protocol.reloaded import Reloaded
from fitserve.protocol.status import ModelStatus, Phase

T = TypeVar("T")
AdminEndpoint = Callable[[T, "AdminContext"], Awaitable[object]]

PROMETHEUS_TEXT = "text/plain; version=0.0.4"

MAX_VRAM = Meta(
    description="The most to use of each GPU, as in 8GiB, 80% or CUDA0=0,CUDA1=8GiB; null is all that is free."
)
MAX_RAM = Meta(description="The most to use of the host; null is all that is free.")
MARGIN = Meta(
    description="What is left free on each device and the host, or by name as in max_vram; null is the default."
)
NewSize = Annotated[str, Meta(max_length=100)] | int | None
NewSizes = Annotated[str, Meta(max_length=2000)] | int | Annotated[dict[str, NewSize], Meta(max_length=64)] | None
ModelName = Annotated[str, Meta(min_length=1, description="The id or an alias of a model that the server has.")]


class Probe(Struct):
    status: str


class MemoryLimits(Struct):
    max_vram: Annotated[str | None, MAX_VRAM]
    max_ram: Annotated[str | None, MAX_RAM]
    margin: Annotated[str | None, MARGIN]

    @classmethod
    def of(cls, in_force: Limits) -> "MemoryLimits":
        return cls(**{name: _limit_text(limit) for name, limit in asdict(in_force).items()})


class ServerStatus(Struct):
    version: Annotated[str, Meta(description="The version of fitserve.")]
    ready: Annotated[bool, Meta(description="Whether requests will be served, as /readyz says.")]
    phase: Annotated[Phase, Meta(description="Where the server is between its start and its stop.")]
    limits: Annotated[MemoryLimits, Meta(description="The limits on memory that are in force.")]
    steering: Annotated[
        AdminAccess, Meta(description="Who may steer from here: any program, the admin key, or nobody.")
    ]
    is_admin: Annotated[bool, Meta(description="Whether this request came with the admin key.")]
    models: Annotated[list[ModelStatus], Meta(description="Every model that the server offers.")]


class LimitChanges(Struct, forbid_unknown_fields=True):
    """A limit that is left out stays as it is."""

    max_vram: Annotated[NewSizes | UnsetType, MAX_VRAM] = UNSET
    max_ram: Annotated[NewSize | UnsetType, MAX_RAM] = UNSET
    margin: Annotated[NewSizes | UnsetType, MARGIN] = UNSET


class NoFields(Struct, forbid_unknown_fields=True):
    pass


class ModelChoice(Struct):
    model: ModelName


class ModelOrAll(Struct, forbid_unknown_fields=True):  # a misspelt key must not come to mean every model
    model: ModelName | None = None


class ModelDone(Struct, omit_defaults=True):
    success: bool
    model: Annotated[str, Meta(description="Its id.")]
    unchanged: Annotated[bool, Meta(description="Present if there was nothing to load, or to unload.")] = False


class ModelsDone(Struct, omit_defaults=True):
    success: bool
    models: Annotated[list[str], Meta(description="Their ids.")]
    refitted: Annotated[list[str], Meta(description="Present if some of them now have other settings.")] = []


# Watching the server


@get_route("/health", Probe, access=Access.PUBLIC, also=["/v1/health"])
async def health() -> Probe:
    """200 while the server lives, whatever its models do."""
    return Probe("ok")


@get_route("/readyz", Probe, access=Access.PUBLIC)
async def readiness(request: HttpRequest) -> Probe:
    """200 when requests will be served, and otherwise 503. With `?models=all`, every model must be able to serve."""
    models = server_of(request).models
    if not models.ready:
        message = "The server is loading, stopping, or cannot load its model. /status says which."
        raise ApiError(message, status=503, code="not_ready")
    if request.query_params.get("models") == "all" and models.unserved():
        message = "A model has failed, or could not be downloaded. The server's log says which, and why."
        raise ApiError(message, status=503, code="not_ready")
    return Probe("ready")


@get_route("/status", ServerStatus, access=Access.EITHER_KEY)
async def status(request: HttpRequest) -> ServerStatus:
    """Each model's settings, load attempts, devices and running requests. `?cards=read` also reads idle GPUs."""
    server, headers = server_of(request), dict(request.scope["headers"])
    await server.models.refresh_status(idle_cards=request.query_params.get("cards") == "read")
    return ServerStatus(
        version=fitserve_version(),
        ready=server.models.ready,
        phase=server.models.phase,
        limits=MemoryLimits.of(server.models.limits),
        steering=admin_access(server.options, headers),
        is_admin=has_admin_key(server.options, headers),
        models=server.models.status(),
    )


@get_route("/metrics", str, access=Access.PUBLIC)
async def metrics(request: HttpRequest) -> Response[bytes]:
    """Metrics in Prometheus' text format."""
    server = server_of(request)
    key_names = [key.name for key in server.options.api_keys]
    return Response(server.metrics.render(key_names), media_type=PROMETHEUS_TEXT)


@get_route("/metrics/picker", str, access=Access.PUBLIC)
async def picker_metrics(request: HttpRequest) -> Response[bytes]:
    """Four totals over all models, cheap enough for a router to scrape many times a second."""
    return Response(render_pod_load(server_of(request).models.pod_load()), media_type=PROMETHEUS_TEXT)


@get_route("/limits", MemoryLimits, access=Access.EITHER_KEY)
async def show_limits(request: HttpRequest) -> MemoryLimits:
    """The limits on memory that are in force."""
    return MemoryLimits.of(server_of(request).models.limits)


# Changing the server


class AdminContext:
    """Runs one admin request, from its body to its log line.

    Unlike a request to a model, it is not cancelled when its client leaves. It also takes no share of the memory and
    the connections for requests, so that it works on a full server.
    """

    def __init__(self, request: HttpRequest, path: str) -> None:
        self.server = server_of(request)
        self.subject = ""  # for the log: ids and amounts, never the request's own text
        self._request = request
        self._action = path.rpartition("/")[2]
        self._id = request_id_of(request)
        self._started = time.monotonic()

    async def run(self, body_type: type[T], endpoint: AdminEndpoint[T]) -> Response[object]:
        headers = {"x-request-id": self._id}
        try:
            result = await endpoint(await self._read_body(body_type), self)
        except Exception as cause:
            if isinstance(cause, UnknownModelError):
                self.subject = ""
            error = as_api_error(cause, self._id)
            self._log(error.status, error.code)
            return Response(ErrorBody.of(error), status_code=error.status, headers=headers | error.headers)
        self._log(200, None)
        return Response(result, status_code=200, headers=headers)

    async def _read_body(self, body_type: type[T]) -> T:
        raw_body = await read_body(self._request, limits.ADMIN_BODY_BYTES)
        if raw_body is None:
            raise ApiError("The body ended early. Send all of it.")
        if not raw_body and body_type is NoFields:
            return body_type()
        decoded_size(raw_body)  # for its check of the nesting
        return decode_body(raw_body, body_type, {})

    def _log(self, status: int, error_code: str | None) -> None:
        by = "admin key" if self.server.options.admin_key else "local"
        seconds = round(time.monotonic() - self._started, 3)
        fields = {
            "event": "steering",
            "request_id": self._id,
            "action": self._action,
            "subject": self.subject,
            "by": by,
            "status": status,
            "error": error_code,
            "seconds": seconds,
        }
        outcome = f"failed with {status} {error_code}" if error_code else f"done in {seconds:.2f} s"
        what = f"{self._action} {self.subject}".rstrip()
        log.info("steering (%s): %s, %s", by, what, outcome, extra={"fields": fields})


def admin_route(path: str, body_type: type[T], response: type) -> Callable[[AdminEndpoint[T]], HTTPRouteHandler]:
    """Declare a POST that only an operator may send. The function's docstring describes the route."""

    def declare(endpoint: AdminEndpoint[T]) -> HTTPRouteHandler:
        async def handler(request: HttpRequest) -> Response[object]:
            return await AdminContext(request, path).run(body_type, endpoint)

        spec = RouteSpec(
            path=path,
            name=endpoint.__name__,
            summary=endpoint.__doc__ or "",
            access=Access.ADMIN,
            request=body_type,
            response=response,
        )
        return spec.handled_by(handler)

    return declare


@admin_route("/models/load", ModelChoice, ModelDone)
async def load_model(body: ModelChoice, ctx: AdminContext) -> ModelDone:
    """Load a model. Answers once it serves."""
    ctx.subject = ctx.server.model_label(body.model)  # in case it fails
    ready = {model.id for model in ctx.server.models.status() if model.state in ("ready", "refitting")}
    ctx.subject = await ctx.server.models.load(body.model)
    return ModelDone(True, ctx.subject, unchanged=ctx.subject in ready)


@admin_route("/models/unload", ModelChoice, ModelDone)
async def unload_model(body: ModelChoice, ctx: AdminContext) -> ModelDone:
    """Unload a model. Answers once its running answers have ended and its memory is free."""
    ctx.subject = ctx.server.model_label(body.model)  # in case it fails
    not_loaded = {model.id for model in ctx.server.models.status() if model.state in ("unloaded", "failed")}
    ctx.subject = await ctx.server.models.unload(body.model)
    return ModelDone(True, ctx.subject, unchanged=ctx.subject in not_loaded)


@admin_route("/models/forget", ModelOrAll, ModelsDone)
async def forget_failures(body: ModelOrAll, ctx: AdminContext) -> ModelsDone:
    """Drop what failures taught one model, or with null every model."""
    before = {model.id: model.effective for model in ctx.server.models.status()}
    model_ids = await ctx.server.models.forget(body.model)
    after = {model.id: model.effective for model in ctx.server.models.status()}
    ctx.subject = ", ".join(model_ids)
    return ModelsDone(True, model_ids, refitted=[id for id in model_ids if before.get(id) != after.get(id)])


@admin_route("/limits", LimitChanges, MemoryLimits)
async def change_limits(body: LimitChanges, ctx: AdminContext) -> MemoryLimits:
    """Change limits on memory until the server restarts. Answers once the models have refitted."""
    models = ctx.server.models
    changes = {name: _parse_limit(name, value) for name, value in asdict(body).items() if value is not UNSET}
    if changes:
        ctx.subject = " ".join(f"{name}={_limit_text(new) or 'none'}" for name, new in changes.items())
        before = models.limits
        await models.change_limits(changes)
        if models.limits != before:
            ctx.server.metrics.note_limits_changed()
    return MemoryLimits.of(models.limits)


@admin_route("/reload", NoFields, Reloaded)
async def reload(_body: NoFields, ctx: AdminContext) -> Reloaded:
    """Read the configuration and the key file again. Answers once the models have refitted."""
    server = ctx.server
    if not server.options.reload:
        raise ApiError("This server has no configuration to read again.")
    done = await server.options.reload(server.use_keys)
    ctx.subject = f"(needs a restart: {', '.join(done.needs_restart)})" if done.needs_restart else ""
    return done


def _limit_text(limit: DeviceAmounts | None) -> str | None:
    return device_amounts_text(limit) if limit else None


def _parse_limit(name: str, value: object) -> DeviceAmounts | None:
    """Read a limit, which is spelt as in the configuration."""
    if value is None or str(value).strip().lower() == "auto":
        return None
    try:
        return parse_amount(str(value)) if name == "max_ram" else parse_device_amounts(value)
    except ValueError as error:
        raise ApiError(f"Invalid `{name}`: {error}.", param=name) from None
