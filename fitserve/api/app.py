"""Builds the Litestar app from the routes of every dialect."""

from litestar import Litestar, Response
from litestar.config.app import AppConfig
from litestar.datastructures import State

from fitserve.api import admin
from fitserve.api.dialects import cohere
from fitserve.api.dialects.anthropic import messages
from fitserve.api.dialects.anthropic.wire import MessagesError
from fitserve.api.dialects.llama_server import completion, embedding, props, rerank, tokenize
from fitserve.api.dialects.ollama import embed as ollama_embed
from fitserve.api.dialects.ollama import generate as ollama_generate
from fitserve.api.dialects.ollama import models as ollama_models
from fitserve.api.dialects.ollama.wire import OllamaError
from fitserve.api.dialects.openai import chat, completions, embeddings, models, responses, transcriptions
from fitserve.api.errors import ApiError, ErrorBody, ErrorShape, as_api_error
from fitserve.api.finished import FinishedRequest
from fitserve.api.http.access import AccessControl, cors_config
from fitserve.api.http.request import request_id_of
from fitserve.api.http.routes import RouteSpec, spec_of
from fitserve.api.state import ApiOptions, HttpRequest, ServerState, server_of
from fitserve.api.ui.pages import reference_routes, status_page_routes
from fitserve.supervisor.interface import Models

# In the order of the manual and of /docs.
ROUTES = (
    chat.create_chat_completion,
    completions.create_completion,
    responses.create_response,
    messages.create_message,
    messages.count_tokens,
    transcriptions.create_transcription,
    embeddings.create_embeddings,
    embedding.create_native_embeddings,
    rerank.rerank,
    cohere.rerank,
    completion.create_native_completion,
    completion.infill,
    tokenize.tokenize,
    tokenize.detokenize,
    tokenize.apply_template,
    chat.count_chat_tokens,
    responses.count_response_tokens,
    props.properties,
    props.slots,
    props.adapters,
    models.list_models,
    models.retrieve_model,
    ollama_generate.ollama_chat,
    ollama_generate.ollama_generate,
    ollama_embed.ollama_embed,
    ollama_embed.ollama_embeddings,
    ollama_models.ollama_tags,
    ollama_models.ollama_show,
    ollama_models.ollama_ps,
    ollama_models.ollama_version,
    admin.load_model,
    admin.unload_model,
    admin.forget_failures,
    admin.show_limits,
    admin.change_limits,
    admin.reload,
    admin.health,
    admin.readiness,
    admin.status,
    admin.metrics,
    admin.picker_metrics,
)
ERROR_SHAPES_BY_PREFIX: dict[str, type[ErrorShape]] = {"/api/": OllamaError, "/v1/messages/": MessagesError}


class _App(Litestar):
    @staticmethod
    def _patch_opentelemetry_middleware(config: AppConfig) -> AppConfig:
        """Litestar would import OpenTelemetry wherever it is installed, to look for middleware that we do not use."""
        return config


def create_app(served_models: Models, options: ApiOptions) -> Litestar:
    specs = [spec_of(route) for route in ROUTES]
    return _App(
        [*ROUTES, *ollama_models.refused_routes(), *reference_routes(specs), *status_page_routes()],
        state=State({"server": ServerState(served_models, options)}),
        guards=[AccessControl(options).guard],
        cors_config=cors_config(options),
        exception_handlers={Exception: _error_response},
        logging_config=None,
        openapi_config=None,  # `ui/openapi.py` says why
        debug=False,
    )


def _error_response(request: HttpRequest, cause: Exception) -> Response[object]:
    """Answer what fails outside a `RequestContext`: an unknown path, a refusal by access control, or a GET."""
    request_id = request_id_of(request)
    error = as_api_error(cause, request_id)
    declared = request.route_handler.opt if "route_handler" in request.scope else {}
    spec: RouteSpec | None = declared.get("spec")
    if error.status in (401, 403):
        _record_refusal(request, request_id, spec.path if spec else request.scope["path_template"], error)
    error_shape = declared.get("error") or _error_shape_at(request.scope["path"])
    headers = {"x-request-id": request_id, **error.headers}
    return Response(error_shape.of(error), status_code=error.status, headers=headers)


def _error_shape_at(path: str) -> type[ErrorShape]:
    """The shape that the clients of this path can read, where no route matches it or its method."""
    shapes = (shape for prefix, shape in ERROR_SHAPES_BY_PREFIX.items() if f"{path}/".startswith(prefix))
    return next(shapes, ErrorBody)


def _record_refusal(request: HttpRequest, request_id: str, route: str, error: ApiError) -> None:
    server = server_of(request)
    model = server.model_label(None)
    if request.method != "POST":  # only counted, since a page that polls without its key would flood the log
        server.metrics.requests.count_request(model, route, error.status)
        return
    refused = FinishedRequest(
        request_id=request_id, route=route, model=model, status=error.status, error=error.code, reason=error.reason
    )
    refused.record(server.metrics.requests)
