"""What /docs and the OpenAPI document say of /status and of steering."""

import json
import re

from markupsafe import escape


def objects_within(name, schemas):
    yield name
    for inner in set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(schemas[name]))):
        yield from objects_within(inner, schemas)


def test_every_field_of_status_is_described(stage):
    schemas, page = stage.http.get("/openapi.json").json()["components"]["schemas"], stage.http.get("/docs").text
    described = {
        f"{name}.{field}": schema.get("description")
        for name in objects_within("ServerStatus", schemas)
        for field, schema in schemas[name].get("properties", {}).items()
    }
    assert {"ModelStatus.happenings", "Settings.context", "Failure.words"} <= described.keys()
    assert [field for field, text in described.items() if not text or escape(text) not in page] == []


def test_each_method_of_a_path_is_there_with_the_keys_that_it_takes(stage):
    limits = stage.http.get("/openapi.json").json()["paths"]["/limits"]
    keys = {method: [key for choice in operation["security"] for key in choice] for method, operation in limits.items()}
    assert keys == {"get": ["key", "admin_key"], "post": ["admin_key"]}
