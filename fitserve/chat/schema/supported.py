"""Find the part of a JSON Schema that llguidance can enforce, by asking it."""

from typing import Any, NamedTuple

from fitserve.chat.conversation import Schema
from fitserve.chat.schema.grammar import grammar_error, json_grammar
from fitserve.chat.schema.normalize import DEFINITIONS, inline_refs, map_subschemas, resolve_ref, without

KEPT_FIRST = ("type", "enum", "const", "properties", "required", "items")  # where keywords clash, these stay


class Dropped(NamedTuple):
    keyword: str
    path: str  # the names of the properties that lead to it


def supported_subset(schema: Schema) -> tuple[Schema, list[Dropped]]:
    """Drop the keywords that llguidance refuses. Whatever matched the schema matches the result."""
    if _compiles(schema):
        return schema, []
    for root in (schema, inline_refs(schema)):  # a reference can point into a part that had to go
        dropped: list[Dropped] = []
        subset = _drop_unsupported(root, root, "", dropped)
        if _compiles(subset):
            return subset, dropped
    anything: Schema = {"type": "object"} if schema.get("type") == "object" else {}
    return anything, [Dropped("the whole schema", "")]


def _drop_unsupported(schema: Any, root: Schema, path: str, dropped: list[Dropped]) -> Any:
    def is_supported(part: Schema) -> bool:
        return _compiles(_without_refs(part, root))

    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        dropped.append(Dropped("type", path))
        return {}
    has_definitions = any(keyword in schema for keyword in DEFINITIONS)
    if not has_definitions and is_supported(schema):
        return schema

    # The fault may lie in a child alone.
    schema = map_subschemas(
        schema, lambda child, name: _drop_unsupported(child, root, f"{path}.{name}".strip("."), dropped)
    )
    if is_supported(schema):
        return schema

    kept: Schema = {}
    for keyword in sorted(schema, key=_rank):
        if is_supported(kept | {keyword: schema[keyword]}):
            kept[keyword] = schema[keyword]
            continue
        dropped.append(Dropped(keyword, path))
        if keyword == "oneOf" and is_supported(kept | {"anyOf": schema[keyword]}):
            kept["anyOf"] = schema[keyword]
    if "patternProperties" in schema and "patternProperties" not in kept:
        kept.pop("additionalProperties", None)  # or it would forbid those properties
    return kept


def _rank(keyword: str) -> int:
    return KEPT_FIRST.index(keyword) if keyword in KEPT_FIRST else len(KEPT_FIRST)


def _without_refs(schema: Any, root: Schema) -> Any:
    """A part that can be compiled alone: without sound references, and without definitions, which are judged apart."""
    if not isinstance(schema, dict):
        return schema
    part = without(schema, *DEFINITIONS)
    if resolve_ref(schema.get("$ref"), root) is not None:
        del part["$ref"]
    return map_subschemas(part, lambda child, _: _without_refs(child, root))


def _compiles(schema: Schema) -> bool:
    return not grammar_error(json_grammar(schema))
