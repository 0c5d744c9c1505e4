"""The schema of a tool's arguments, and a view into it for the formats that do not write arguments as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from fitserve.chat.conversation import ChatError, Schema, Tool
from fitserve.chat.schema.grammar import LARK_KEYWORD, GrammarBuilder, grammar_error
from fitserve.chat.schema.normalize import normalize, without
from fitserve.chat.schema.tool_grammar import ToolGrammar

ANY_OBJECT: Schema = {"type": "object"}
OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
CONSTRAINING_KEYWORDS = OBJECT_KEYWORDS | {
    *("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "minItems", "maxItems", "uniqueItems"),
    *("patternProperties", "propertyNames", "unevaluatedProperties", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}


class Keywords(Struct, rename="camel"):
    type: str | list[str] | None = None
    enum: list[Any] | None = None
    any_of: list[Schema | bool] = []
    ref: str = msgspec.field(default="", name="$ref")
    lark: str = msgspec.field(default="", name=LARK_KEYWORD)
    min_length: int = 0
    max_length: int | None = None
    items: Schema | bool = True
    min_items: int = 0
    max_items: int | None = None
    properties: dict[str, Schema | bool] = {}
    required: list[str] = []
    additional_properties: Schema | bool = True


class Shape:
    """A part of a schema. Whatever it does not understand is left for llguidance to enforce as JSON."""

    def __init__(self, schema: Schema | bool, root: Schema) -> None:
        if not isinstance(schema, dict):
            schema = {} if schema else {"enum": []}  # `true` allows anything, and `false` nothing
        self.schema: Schema = schema
        self.root = root
        self.constraints = CONSTRAINING_KEYWORDS & self.schema.keys()
        try:
            self.keywords = msgspec.convert(self.schema, Keywords)
        except msgspec.ValidationError:
            self.keywords = Keywords()
            self.constraints |= {"a malformed keyword"}

    def child(self, schema: Schema | bool) -> "Shape":
        return Shape(schema, self.root)

    def is_plain(self, kind: str, *keywords: str) -> bool:
        """Whether it is of this type, and is constrained by no other keywords than these."""
        return self.keywords.type == kind and self.constraints <= {"type", *keywords}

    @property
    def is_text(self) -> bool:
        """Whether it can be written without quotes. A string with a `pattern` or `format` is generated as JSON."""
        return self.is_plain("string", "minLength", "maxLength")

    @property
    def is_object(self) -> bool:
        declares_required = self.keywords.properties.keys() >= set(self.keywords.required)
        return declares_required and self.is_plain("object", *OBJECT_KEYWORDS)

    @property
    def choices(self) -> list[Any]:
        """The values, if the schema does nothing but list them."""
        if self.constraints - {"type"} not in ({"enum"}, {"const"}):
            return []
        values = self.keywords.enum or ([self.schema["const"]] if "const" in self.schema else [])
        if self.keywords.type is None:
            return values
        if self.keywords.type == "string":
            return [value for value in values if isinstance(value, str)]
        return []

    def branches(self) -> list["Shape"]:
        """The alternatives that references, `anyOf` and lists of types stand for."""
        branches = []
        followed: set[str] = set()
        unseen = [self]
        while unseen:  # a chain of references can be longer than Python's stack
            shape = unseen.pop()
            options = shape._options()
            if options is None:
                branches.append(shape)
            elif shape.constraints != {"$ref"}:
                unseen += map(self.child, reversed(options))
            elif shape.keywords.ref not in followed:
                followed.add(shape.keywords.ref)
                unseen += map(self.child, options)
        return branches

    def _options(self) -> list[Schema | bool] | None:
        if self.constraints == {"$ref"} and (target := self._target()) is not None:
            return [target]
        if self.constraints == {"anyOf"} and self.keywords.any_of:
            return self.keywords.any_of
        if isinstance(self.keywords.type, list) and self.keywords.type:
            return [self._narrowed(kind) for kind in dict.fromkeys(self.keywords.type) if self._may_be(kind)]
        return None

    def text_rule(self, grammar: GrammarBuilder, closer: str) -> str:
        """The grammar of a string without quotes, and of the marker that ends it."""
        if self.keywords.lark:
            return grammar.lark_through(self.keywords.lark, closer)
        return grammar.text_through(closer, self.keywords.min_length, self.keywords.max_length)

    def standalone(self) -> Schema:
        """This part as a schema of its own, whose references still find their targets."""
        if self.schema is self.root or '"$ref"' not in json.dumps(self.schema):
            return self.schema
        return with_definitions(_as_definition(self.schema, "root"), {"root": self.root})

    def _may_be(self, kind: str) -> bool:
        return kind != "null" or self.keywords.enum is None or None in self.keywords.enum

    def _narrowed(self, kind: str) -> Schema:
        if kind == "null" and "const" not in self.schema:
            return {"type": "null"}
        return {**self.schema, "type": kind}

    def _target(self) -> Schema | None:
        origin, *path = self.keywords.ref.split("/")
        target: Any = self.root if origin == "#" else None
        for step in path:
            target = target.get(step) if isinstance(target, dict) else None
        return target if isinstance(target, dict) else None


def with_definitions(outer: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """Add whole schemas to `outer`, which can then refer to them as `#/$defs/NAME`."""
    return {**outer, "$defs": {name: _as_definition(schema, name) for name, schema in definitions.items()}}


def _as_definition(schema: Schema, name: str) -> Schema:
    inner = without(schema, "$id", "$schema", "x-guidance")
    moved: Schema = json.loads(json.dumps(inner).replace('"$ref": "#', f'"$ref": "#/$defs/{name}'))
    return moved


def arguments_schema(tool: Tool) -> Schema:
    """What the arguments of a call must match. Where a tool lists its parameters, the model may not invent more."""
    parameters: Schema = normalize(tool.parameters)
    schema = parameters if "$ref" in parameters else ANY_OBJECT | parameters
    lists_parameters = not parameters or "properties" in parameters
    if lists_parameters and Shape(schema, schema).is_object:
        schema = {"additionalProperties": False, **schema}
    if tool.lark is None:
        return schema

    _check_tool_grammar(tool.name, tool.lark)
    # JSON formats look for the grammar on the whole schema, and the others on its one parameter.
    properties = {name: {**value, LARK_KEYWORD: tool.lark} for name, value in schema["properties"].items()}
    return {**schema, "properties": properties, LARK_KEYWORD: tool.lark}


def _check_tool_grammar(name: str, source: str) -> None:
    try:
        ToolGrammar(source)
        problem = " ".join(grammar_error(source).split())[:300]
    except ChatError as error:
        problem = str(error)
    if problem:
        raise ChatError(f"The grammar of the tool {name!r} cannot be enforced: {problem}")
