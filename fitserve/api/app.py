"""Puts the routes together."""

from typing import Any

from litestar import Litestar, Request, Response
from litestar.datastructures import State
from litestar.middleware import DefineMiddleware

from fitserve.api.access import AccessControl, cors_config
from fitserve.api.dialects.chat.route import create_chat_completion
from fitserve.api.dialects.llama_server import about, completion, rerank, tokens
from fitserve.api.dialects.messages.route import count_tokens, create_message
from fitserve.api.dialects.responses.route import create_response
from fitserve.api.endpoint import CONTRACT
from fitserve.api.errors import ErrorBody, as_api_error
from fitserve.api.exchange import new_request_id
from fitserve.api.options import ApiOptions
from fitserve.api.request_log import Finished
from fitserve.api.routes import completions, embeddings, operations, reference, steering
from fitserve.api.routes.models import list_models, retrieve_model
from fitserve.api.routes.status_page import page_routes
from fitserve.api.service import Service, service_of
from fitserve.supervisor.interface import Models

ROUTES = (
    create_chat_completion,
    completions.create_completion,
    create_response,
    create_message,
    count_tokens,
    embeddings.create_embeddings,
    rerank.rerank,
    completion.create_native_completion,
    completion.infill,
    tokens.tokenize,
    tokens.detokenize,
    tokens.apply_template,
    tokens.count_chat_tokens,
    tokens.count_response_tokens,
    about.properties,
    about.slots,
    about.adapters,
    list_models,
    retrieve_model,
    steering.load_model,
    steering.unload_model,
    steering.forget_failures,
    steering.show_limits,
    steering.change_limits,
    operations.health,
    operations.readiness,
    operations.status,
    operations.metrics,
)


def create_app(models: Models, options: ApiOptions) -> Litestar:
    return Litestar(
        [*ROUTES, *reference.routes_describing(ROUTES), *page_routes()],
        state=State({"service": Service(models, options)}),
        middleware=[DefineMiddleware(AccessControl, options=options)],
        cors_config=cors_config(options),
        exception_handlers={Exception: _refuse},
        logging_config=None,
        openapi_config=None,
        debug=False,
    )


def _refuse(request: Request[Any, Any, Any], cause: Exception) -> Response[object]:
    """For what fails outside an `Exchange`."""
    request_id = new_request_id()
    error = as_api_error(cause, request_id)
    contract = request.route_handler.opt.get(CONTRACT) if "route_handler" in request.scope else None
    if error.status in (401, 403):
        service = service_of(request)
        model, route = service.model_label(None), contract.path if contract else request.scope["path_template"]
        if request.method == "POST":
            refused = Finished(
                request_id=request_id,
                route=route,
                model=model,
                status=error.status,
                error=error.code,
                reason=error.reason,
            )
            refused.record(service.metrics.traffic)
        else:  # a page that polls without its key would flood the log
            service.metrics.traffic.count_request(model, route, error.status)
    body = (contract.error if contract else ErrorBody).of(error)
    return Response(body, status_code=error.status, headers={"x-request-id": request_id, **error.headers})
