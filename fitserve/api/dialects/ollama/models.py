"""/api/tags, /api/show, /api/ps and /api/version, none of which loads a model, and the routes that are refused."""

import json
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

from litestar import route
from litestar.handlers import HTTPRouteHandler
from msgspec import Meta, Struct

from fitserve.api.dialects.common import settings_in_force
from fitserve.api.dialects.ollama.files import Files, OllamaDetails
from fitserve.api.dialects.ollama.wire import ModelName, OllamaError
from fitserve.api.dialects.openai.models import model_cards, promised_context
from fitserve.api.errors import ApiError
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.http.routes import get_route
from fitserve.api.state import HttpRequest, fitserve_version, server_of
from fitserve.fit.ladder import longest_context
from fitserve.fit.memory import HOST, ModelShape
from fitserve.models.gguf import Value
from fitserve.protocol.errors import UnknownModelError

# Clients decide by this what they may send. It is the first Ollama that has all of our routes and fields.
API_VERSION = "0.14.0"
FOR_EVER = timedelta(days=36500)
HEADER_SECONDS = 0.2  # that one listing spends on whole headers, which are kept for the next
OPTION_NAMES = {"max_tokens": "num_predict"}

REFUSED_ROUTES = {
    "/api/pull": "download a model. Run `fitserve pull NAME` on the server's machine",
    "/api/push": "upload a model. Use `hf upload`",
    "/api/create": "create a model. Add a [[models]] entry with `system` to the --config file, then `fitserve reload`",
    "/api/blobs/{digest:str}": "upload a file. Put it in the server's --models-dir",
    "/api/copy": "copy a model. Give it `aliases` in the --config file, then `fitserve reload`",
    "/api/delete": "delete a model. Run `fitserve rm NAME` on the server's machine",
}


class OllamaVersion(Struct):
    version: Annotated[str, Meta(description="That of Ollama whose API this is.")]
    fitserve: str


class OllamaModel(Struct):
    name: str
    model: str
    modified_at: datetime
    size: Annotated[int, Meta(description="Of its files.")]
    digest: Annotated[str, Meta(description="Equal for the same weights and adapters on one machine.")]
    details: OllamaDetails


class OllamaModels(Struct):
    models: list[OllamaModel]


class OllamaLoadedModel(Struct):
    name: str
    model: str
    size: Annotated[int, Meta(description="The memory that it holds.")]
    size_vram: int
    digest: str
    details: OllamaDetails
    expires_at: Annotated[datetime, Meta(description="When it unloads if no request comes.")]
    context_length: Annotated[int, Meta(description="The context that is promised.")]


class OllamaLoadedModels(Struct):
    models: list[OllamaLoadedModel]


class OllamaShowRequest(Struct):
    model: ModelName | None = None
    name: Annotated[ModelName | None, Meta(description="The older name of model.")] = None


class OllamaModelInfo(Struct):
    capabilities: list[str]
    details: OllamaDetails
    model_info: Annotated[dict[str, Value], Meta(description="The file's keys, with the context that is promised.")]
    modified_at: datetime
    parameters: str
    template: Annotated[str, Meta(description="In Jinja.")]
    system: str
    license: str = ""
    modelfile: str = ""


@get_route("/api/version", OllamaVersion, error=OllamaError)
async def ollama_version() -> OllamaVersion:
    """The version of Ollama whose API is served."""
    return OllamaVersion(API_VERSION, fitserve_version())


@get_route("/api/tags", OllamaModels, error=OllamaError)
async def ollama_tags(request: HttpRequest) -> OllamaModels:
    """List the models and their aliases, as Ollama does."""
    server = server_of(request)
    cards = await model_cards(server)
    deadline = time.monotonic() + HEADER_SECONDS
    models = []
    for card in cards:
        with suppress(UnknownModelError):  # it was removed meanwhile
            files = await Files.of(await server.models.describe(card.id, read_files=time.monotonic() < deadline))
            name = _with_tag(card.id)
            models.append(OllamaModel(name, name, files.modified_at, files.size, files.digest, files.details))
    return OllamaModels(models)


@get_route("/api/ps", OllamaLoadedModels, error=OllamaError)
async def ollama_ps(request: HttpRequest) -> OllamaLoadedModels:
    """List the loaded models, with their memory."""
    models = server_of(request).models
    loaded = []
    for status in models.status():
        if not (settings := settings_in_force(status)):
            continue
        description = await models.describe(status.id)
        files = await Files.of(description)
        memory = next((attempt.actual for attempt in reversed(status.attempts) if attempt.actual), ())
        # The embedding table stays on the host whatever fits, and clients show any such share as a model that spills.
        all_on_gpus = settings.all_on_gpus(files.number("block_count") + 1)
        on_host = 0 if all_on_gpus else sum(usage.total for usage in memory if usage.device == HOST)
        on_gpus = sum(usage.total for usage in memory if usage.device != HOST)
        idle_left = timedelta(seconds=min(description.idle_seconds_left, FOR_EVER.total_seconds()))
        model = OllamaLoadedModel(
            name=_with_tag(status.id),
            model=_with_tag(status.id),
            size=on_host + on_gpus,
            size_vram=on_gpus,
            digest=files.digest,
            details=files.details,
            expires_at=datetime.now(UTC) + idle_left,
            context_length=status.reachable_context or settings.context,
        )
        loaded.append(model)
    return OllamaLoadedModels(loaded)


@model_route("/api/show", OllamaShowRequest, OllamaModelInfo, error=OllamaError)
async def ollama_show(body: OllamaShowRequest, ctx: RequestContext) -> OllamaModelInfo:
    """Describe a model's file, capabilities and context, without loading it."""
    models = ctx.server.models
    name = body.model or body.name
    description = await models.describe(name)
    spec, files = description.spec, await Files.of(description)
    status = next(status for status in models.status() if status.id == description.model_id)

    keys = {"general.architecture": files.architecture, **files.keys}
    keys["general.basename"] = spec.id  # Copilot shows this, and two quantizations would look alike
    shape = ModelShape(blocks=files.number("block_count"), trained_context=files.number("context_length"))
    longest = spec.requested.context or longest_context(spec.requested, shape)
    if context := promised_context(status) or longest:
        keys[f"{files.architecture}.context_length"] = context

    preset = spec.preset
    parameters: list[tuple[str, object]] = [("num_ctx", context)] if context else []
    parameters += [(OPTION_NAMES.get(name, name), value) for name, value in preset.sampling.items()]
    parameters += [("stop", json.dumps(stop, ensure_ascii=False)) for stop in preset.stop or ()]
    return OllamaModelInfo(
        capabilities=files.capabilities,
        details=files.details,
        model_info=keys,
        modified_at=files.modified_at,
        parameters="\n".join(f"{name:<30} {value}" for name, value in parameters),
        system=preset.system or "",
        template=files.chat_template,
    )


def refused_routes() -> list[HTTPRouteHandler]:
    """No request may change the files of a server, so these only say what to do instead."""

    def refusing(path: str, what: str) -> HTTPRouteHandler:
        async def refuse() -> bytes:
            raise ApiError(f"A request cannot {what}.", status=403, code="route_refused")

        return route(path, http_method=["POST", "DELETE"], opt={"error": OllamaError})(refuse)

    return [refusing(path, what) for path, what in REFUSED_ROUTES.items()]


def _with_tag(name: str) -> str:
    """Clients add `:latest` to a name without a tag before they look for it in a list."""
    return name if ":" in name else f"{name}:latest"
