"""The OpenAPI document. Its schemas come from the structs that decode and encode the JSON, so they cannot differ."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from litestar.handlers import HTTPRouteHandler

from fitserve.api.access import ADMIN_MAY_READ, NO_KEY_NEEDED, STEERS
from fitserve.api.endpoint import CONTRACT, Contract
from fitserve.api.service import fitserve_version
from fitserve.fit.settings import ROWS, Unit

Json = dict[str, Any]

PATH_PARAMETER = re.compile(r"\{(\w+):\w+\}")
ANSWER_HEADERS = {
    "X-Request-Id": "The request's id in the log and in /status.",
    "X-Fitserve-Context": "The model's context, in tokens.",
    "X-Fitserve-Degraded": "true when the model runs below what was asked for.",
}
KEYS = {"key": "One of --api-key, if the server has any.", "admin_key": "That of --admin-key, if the server has one."}
# Every other setting is described by the help of its flag.
SETTINGS_WITHOUT_A_FLAG = {
    "draft": "guess ahead with the draft model",
    "layer_split": "how many layers each of devices holds",
    "rollback": "wrong guesses that each slot can take back, on a recurrent model",
}


def openapi_document(routes: Iterable[HTTPRouteHandler]) -> Json:
    contracts: list[tuple[HTTPRouteHandler, Contract]] = [(route, route.opt[CONTRACT]) for route in routes]
    kinds = [kind for _, one in contracts for kind in (one.error, one.request, one.response, one.events) if kind]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(kinds, schemas, strict=True))
    _describe_settings(components["Settings"]["properties"])
    paths: Json = {}
    for route, contract in contracts:
        path, operation = contract.path, _operation(contract, schema_of, steers=STEERS in route.opt)
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in PATH_PARAMETER.findall(path)
        ]
        operation["security"] = _security(route)
        paths.setdefault(PATH_PARAMETER.sub(r"{\1}", path), {})["post" if contract.request else "get"] = operation
    schemes = {name: {"type": "http", "scheme": "bearer", "description": text} for name, text in KEYS.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "fitserve", "version": fitserve_version()},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": schemes},
    }


def _describe_settings(fields: Json) -> None:
    for name, row in ROWS.items():
        if text := row.help or SETTINGS_WITHOUT_A_FLAG.get(name):
            fields[name]["description"] = f"{text[0].upper()}{text[1:]}{', in bytes' * (row.unit is Unit.BYTES)}."
        fields[name].pop("default", None)  # the struct's, where a load's is planned


def _security(route: HTTPRouteHandler) -> list[Json]:
    if route.opt.get(NO_KEY_NEEDED):
        return []
    keys = ["admin_key"] if STEERS in route.opt else ["key", "admin_key"] if route.opt.get(ADMIN_MAY_READ) else ["key"]
    return [*({key: []} for key in keys), {}]


def _operation(contract: Contract, schema_of: dict[type, Json], *, steers: bool) -> Json:
    def content(kind: type, media_type: str = "application/json") -> Json:
        return {"text/plain" if kind is str else media_type: {"schema": schema_of[kind]}}

    success: Json = {"description": "The answer.", "content": content(contract.response)}
    responses = {"200": success, "default": {"description": "An error.", "content": content(contract.error)}}
    operation: Json = {"operationId": contract.name, "summary": contract.summary, "responses": responses}
    if contract.request:
        operation["requestBody"] = {"required": True, "content": content(contract.request)}
    if contract.request and not steers:
        success["headers"] = {
            name: {"description": meaning, "schema": {"type": "string"}} for name, meaning in ANSWER_HEADERS.items()
        }
    if contract.events:
        success["content"] |= content(contract.events, "text/event-stream")
    notes = [f"Also at {', '.join(contract.other_paths)}."] * bool(contract.other_paths)
    notes += [f"Refused unless neutral: {', '.join(sorted(contract.unsupported))}."] * bool(contract.unsupported)
    if notes:
        operation["description"] = " ".join(notes)
    return operation
