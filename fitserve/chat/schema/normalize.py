"""Rewrite a JSON Schema without changing what its writer meant."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from fitserve.chat.conversation import Schema

# The keywords that hold other schemas: one, a list of them, or a map from names to them.
SCHEMA_KEYWORDS = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems")
DEFINITIONS = ("$defs", "definitions")
MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
COMBINATORS = ("allOf", "anyOf", "oneOf")

PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
}
MOST_INLINED = 2000  # references; each can double a schema


def without(schema: Schema, *keywords: str) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def map_subschemas(schema: Schema, change: Callable[[Any, str], Any]) -> Schema:
    """Apply `change` to the schemas directly inside this one. Its second argument is a property's name, or ""."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in SCHEMA_KEYWORDS:
            changed[keyword] = change(value, "")
        elif keyword in LIST_KEYWORDS and isinstance(value, list):
            changed[keyword] = [change(child, "") for child in value]
        elif keyword == "properties" and isinstance(value, dict):
            changed[keyword] = {name: change(child, name) for name, child in value.items()}
        elif keyword in MAP_KEYWORDS and isinstance(value, dict):
            changed[keyword] = {name: change(child, "") for name, child in value.items()}
    return changed


def normalize(schema: Any, _property_name: str = "") -> Any:
    """Bring a schema into today's spelling, from that of older drafts, OpenAPI, and languages that write {} as []."""
    if not isinstance(schema, dict):
        return {} if schema in ([], None) else schema
    result = {key: value for key, value in schema.items() if value is not None or key in ("const", "default")}
    result |= {keyword: {} for keyword in MAP_KEYWORDS if result.get(keyword) == []}

    # Draft 3 has `required: true` on the property itself.
    if not isinstance(result.get("required", []), list):
        del result["required"]
    # Before 2020, a tuple was a list under `items`.
    if isinstance(result.get("items"), list) and result["items"]:
        result["prefixItems"] = result["items"]
        result["items"] = result.pop("additionalItems", True)
    # Draft 4 has `exclusiveMinimum: true` beside `minimum`.
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(result.get(exclusive), bool):
            is_exclusive = result.pop(exclusive)
            if is_exclusive and inclusive in result:
                result[exclusive] = result.pop(inclusive)
    if isinstance(type_name := result.get("type"), str):
        result["type"] = PYTHON_TYPES.get(type_name.lower(), type_name.lower())
        if result.get("nullable") is True:
            result["type"] = [result["type"], "null"]
            del result["nullable"]
    return map_subschemas(result, normalize)


def resolve_ref(reference: object, root: Schema) -> Schema | None:
    """The schema that a `$ref` points to, or None if `root` has none there."""
    origin, *steps = unquote(str(reference)).split("/")
    if origin != "#":
        return None
    target: Any = root
    try:
        for step in steps:
            key = int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
            target = target[key]
    except (LookupError, ValueError, TypeError):
        return None
    return target if isinstance(target, dict) else None


def inline_refs(root: Schema) -> Schema:
    """Replace references by their targets. Of one that is recursive, or one too many, only the type is left."""
    inlined = 0

    def inline(schema: Any, ancestors: tuple[object, ...]) -> Any:
        nonlocal inlined
        if not isinstance(schema, dict):
            return schema
        siblings = map_subschemas(without(schema, "$ref", *DEFINITIONS), lambda child, _: inline(child, ancestors))
        reference = schema.get("$ref")
        target = resolve_ref(reference, root)
        if target is None:
            return siblings
        if reference in ancestors or inlined >= MOST_INLINED:
            return {key: target[key] for key in ("type", "description") if key in target} | siblings
        inlined += 1
        return inline(target, (*ancestors, reference)) | siblings

    result: Schema = inline(root, ("#",))
    return result


def merge_into_object(root: Schema) -> Schema:
    """Turn a union or an intersection of objects into one object with all their properties.

    What is left under `anyOf` says only which properties are required together.
    """
    if not root.keys() & set(COMBINATORS):
        return root
    options = {name: [schema] for name, schema in _properties(root).items()}
    required = list(root.get("required", ()))
    variants = []
    for keyword, branch in _branches(root):
        for name, schema in _properties(branch).items():
            if schema not in options.setdefault(name, []):
                options[name].append(schema)
        if keyword == "allOf":
            required += branch.get("required", ())
        else:
            variants.append({"required": branch.get("required", [])})

    merged = {"type": "object"} | without(root, *COMBINATORS)
    merged["properties"] = {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in options.items()}
    merged["required"] = required
    if variants:
        merged["anyOf"] = variants
    return merged


def required_variants(merged: Schema) -> list[Schema]:
    """Split what `merge_into_object` gives into one plain object for every set of properties that may be required."""
    common = without(merged, "anyOf")
    variants = []
    for variant in merged.get("anyOf", [{}]):
        more = variant.get("required", [])
        variants.append(common | {"required": [*common.get("required", ()), *more]} if more else common)
    return variants


def _branches(root: Schema) -> Iterator[tuple[str, Schema]]:
    """The schemas under `allOf`, `anyOf` and `oneOf`, each with its keyword and with its reference followed."""
    for keyword in COMBINATORS:
        if isinstance(branches := root.get(keyword), list):
            for branch in branches:
                if isinstance(branch, dict):
                    yield keyword, (resolve_ref(branch.get("$ref"), root) or {}) | branch


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}
