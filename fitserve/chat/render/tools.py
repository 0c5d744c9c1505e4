"""Describe tools to the model, so that it sees all of their parameters.

Templates that write a schema in a notation of their own skip what they do not know. So a tool is first rendered with a
sentinel on every parameter, and the parameters whose sentinels get lost are added to its description as JSON.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any

from fitserve.chat.conversation import ChatError, Schema, Tool
from fitserve.chat.formats.json_calls import to_json
from fitserve.chat.render.capabilities import QUESTION, ProbedTemplate, ToolDict, tool_dict
from fitserve.chat.render.trusted_text import concat, trusted
from fitserve.chat.schema.normalize import inline_refs, map_subschemas, merge_into_object, normalize

SKIPPED_NAMES = ("type", "description", "properties", "required", "nullable")  # some templates skip such properties
NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


def tool_instructions(tools: Sequence[Tool], example_call: str) -> str:
    """A system prompt about the tools, for a template that does not describe them."""
    functions = "\n".join(to_json(_with_full_schema(tool)["function"]) for tool in tools)
    return concat(
        [
            f"You can call these tools:\n{functions}\n\nTo call a tool, reply in this form:\n",
            trusted(example_call),
            "\nIts result will follow. When you need no tool, answer in plain text.",
        ]
    )


def tool_for_template(template: ProbedTemplate, tool: Tool) -> ToolDict:
    if template.shows_full_schemas:
        return _with_full_schema(tool)
    parameters, lost = _fit_parameters(template, json.dumps(tool.parameters))
    note = f"Parameters as JSON Schema: {to_json(lost)}" if lost else ""
    return tool_dict(tool.name, " ".join(filter(None, [tool.description, note])), parameters)


def simplify_types(tools: Any) -> Any:
    """Take out the lists of types and the non-string defaults that some templates trip over."""
    if isinstance(tools, list):
        return [simplify_types(item) for item in tools]
    if not isinstance(tools, dict):
        return tools
    simple = {key: simplify_types(value) for key, value in tools.items()}
    if isinstance(types := simple.get("type"), list):
        simple["type"] = next((name for name in types if name != "null"), "string")
    if not isinstance(simple.get("default", ""), str | dict):
        simple["default"] = to_json(simple["default"])
    return simple


def _with_full_schema(tool: Tool) -> ToolDict:
    return tool_dict(tool.name, tool.description, normalize(tool.parameters) or NO_PARAMETERS)


@lru_cache(maxsize=512)
def _fit_parameters(template: ProbedTemplate, schema_json: str) -> tuple[Schema, Schema]:
    """The parameters to give the template, and the properties that it will not show in full."""
    schema = NO_PARAMETERS | merge_into_object(inline_refs(normalize(json.loads(schema_json))))
    properties = schema["properties"] if isinstance(schema["properties"], dict) else {}
    outline: Schema = {"type": "object"}
    if "required" in schema:
        outline["required"] = schema["required"]

    wanted = {name: _in_common_keywords(value) for name, value in properties.items()}
    only_types = {name: {"type": _basic_type(value), "description": ""} for name, value in wanted.items()}
    for given in (wanted, only_types):
        with suppress(ChatError):
            shown = _properties_shown(template, outline, given)
            lost = {name: properties[name] for name in given if name not in shown or given[name] != wanted[name]}
            return outline | {"properties": given}, lost
    return NO_PARAMETERS, properties


def _properties_shown(template: ProbedTemplate, outline: Schema, properties: Schema) -> set[str]:
    """The properties of which the template shows everything. Raises `ChatError` if it refuses them."""

    def render(these: Schema) -> str:
        return template.render([QUESTION], [tool_dict("probe", "probe", outline | {"properties": these})])

    render(properties)
    numbers = count()
    expected = {name: [name] for name in properties}
    prompt = render({name: _with_sentinels(value, numbers, expected[name]) for name, value in properties.items()})
    return {name for name in properties if name not in SKIPPED_NAMES and all(word in prompt for word in expected[name])}


def _with_sentinels(schema: Any, numbers: Iterator[int], expected: list[str]) -> Any:
    """Put a new word in place of every description, enum value and nested name, and add the words to `expected`."""

    def sentinel() -> str:
        expected.append(f"mark{next(numbers)}x")
        return expected[-1]

    if not isinstance(schema, dict):
        return schema
    marked = map_subschemas(schema, lambda child, _: _with_sentinels(child, numbers, expected))
    if marked.get("description"):
        marked["description"] = sentinel()
    if isinstance(values := marked.get("enum"), list):
        marked["enum"] = [sentinel() if isinstance(value, str) else value for value in values]
        expected += [to_json(value) for value in values if not isinstance(value, str)]
    if isinstance(nested := marked.get("properties"), dict):
        marked["properties"] = {name if name in SKIPPED_NAMES else sentinel(): child for name, child in nested.items()}
        expected += [f"a property called {name}" for name in nested if name in SKIPPED_NAMES]  # never found
    return marked


def _in_common_keywords(schema: Any) -> Schema:
    """Respell a schema in the keywords that templates know: a union with null as `nullable`, and `const` as `enum`."""
    if not isinstance(schema, dict):
        return {}
    simple = map_subschemas(schema, _child_in_common_keywords)

    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(options := simple.get(keyword), list):
            not_null = [option for option in options if option.get("type") != "null"]
            if len(not_null) == 1:
                del simple[keyword]
                simple = not_null[0] | simple
                if len(options) > 1:
                    simple["nullable"] = True
    if "const" in simple:
        simple["enum"] = [simple.pop("const")]
    if isinstance(types := simple.get("type"), list):
        not_null = [name for name in types if name != "null"]
        if len(not_null) == 1:
            simple |= {"type": not_null[0], "nullable": len(types) > 1}
    if isinstance(values := simple.get("enum"), list):
        simple["enum"] = [value for value in values if value is not None]
        if all(isinstance(value, str) for value in simple["enum"]):
            simple.setdefault("type", "string")
    if "properties" in simple:
        simple.setdefault("type", "object")
    return simple


def _child_in_common_keywords(schema: Any, property_name: str) -> Any:
    if schema is False and not property_name:  # as in `additionalProperties: false`
        return False
    return _in_common_keywords(schema)


def _basic_type(schema: Schema) -> str:
    name = schema.get("type")
    return name if name in ("number", "integer", "boolean", "object") else "string"
