"""The OpenAPI document. Its schemas come from the structs that decode and encode the JSON, so they cannot differ.

msgspec writes them, because Litestar's generator drops bounds: any minimum of 0, and those inside a union.
"""

import re
from collections.abc import Sequence

import msgspec

from fitserve.api.http.access import Access
from fitserve.api.http.form import FORM
from fitserve.api.http.routes import RouteSpec
from fitserve.api.params import JsonObject
from fitserve.api.state import fitserve_version
from fitserve.fit.settings import ROWS, Unit

PATH_PARAMETER = re.compile(r"\{(\w+):\w+\}")
ANSWER_HEADERS = {
    "X-Request-Id": "The request's id in the log and in /status.",
    "X-Fitserve-Context": "The model's context, in tokens.",
    "X-Fitserve-Degraded": "true when the model runs below what was asked for.",
}
KEYS = {"key": "One of --api-key, if the server has any.", "admin_key": "That of --admin-key, if the server has one."}
# The alternatives for each kind of route. The empty one is for a server without keys.
SECURITY: dict[Access, list[JsonObject]] = {
    Access.PUBLIC: [],
    Access.API_KEY: [{"key": []}, {}],
    Access.EITHER_KEY: [{"key": []}, {"admin_key": []}, {}],
    Access.ADMIN: [{"admin_key": []}, {}],
}
# Every other setting is described by the help of its flag.
SETTINGS_WITHOUT_A_FLAG = {
    "draft": "speculate with the draft model",
    "layer_split": "how many layers each of devices holds",
    "rollback": "rejected draft tokens that each slot can take back, on a recurrent model",
}


def openapi_document(specs: Sequence[RouteSpec]) -> JsonObject:
    types = [used for spec in specs for used in (spec.error, spec.request, spec.response, spec.events) if used]
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(types, schemas, strict=True))
    _describe_settings(components["Settings"]["properties"])

    paths: JsonObject = {}
    for spec in specs:
        path = PATH_PARAMETER.sub(r"{\1}", spec.path)
        method = "post" if spec.request else "get"
        paths.setdefault(path, {})[method] = _operation(spec, schema_of)
    schemes = {name: {"type": "http", "scheme": "bearer", "description": text} for name, text in KEYS.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "fitserve", "version": fitserve_version()},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": schemes},
    }


def _describe_settings(fields: JsonObject) -> None:
    for name, row in ROWS.items():
        if text := row.help or SETTINGS_WITHOUT_A_FLAG.get(name):
            unit = ", in bytes" if row.unit is Unit.BYTES else ""
            fields[name]["description"] = f"{text[0].upper()}{text[1:]}{unit}."
        fields[name].pop("default", None)  # a load's values are planned, so the struct's would mislead


def _operation(spec: RouteSpec, schema_of: dict[type, JsonObject]) -> JsonObject:
    def content(body_type: type, media_type: str = "application/json") -> JsonObject:
        return {"text/plain" if body_type is str else media_type: {"schema": schema_of[body_type]}}

    success: JsonObject = {"description": "The answer.", "content": content(spec.response)}
    if spec.events:
        success["content"] |= content(spec.events, spec.media_type)
    if spec.request and spec.access is not Access.ADMIN:
        success["headers"] = {
            name: {"description": meaning, "schema": {"type": "string"}} for name, meaning in ANSWER_HEADERS.items()
        }
    operation: JsonObject = {
        "operationId": spec.name,
        "summary": spec.summary,
        "security": SECURITY[spec.access],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in PATH_PARAMETER.findall(spec.path)
        ],
        "responses": {"200": success, "default": {"description": "An error.", "content": content(spec.error)}},
    }
    if spec.request:
        body = content(spec.request, FORM) if spec.uploads else content(spec.request)
        operation["requestBody"] = {"required": True, "content": body}

    notes = []
    if spec.other_paths:
        notes.append(f"Also at {', '.join(spec.other_paths)}.")
    if spec.unsupported:
        notes.append(f"Refused unless neutral: {', '.join(sorted(spec.unsupported))}.")
    if notes:
        operation["description"] = " ".join(notes)
    return operation
