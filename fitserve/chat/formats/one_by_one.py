"""What the notations share that write arguments one by one: Python's literals, and the grammar of the list."""

import ast
import json
import warnings
from collections.abc import Callable
from typing import Any

from fitserve.chat.conversation import ChatError, Schema
from fitserve.chat.formats.json_calls import NOT_JSON, parse_json, to_json
from fitserve.chat.schema.grammar import GrammarBuilder
from fitserve.chat.schema.normalize import required_variants
from fitserve.chat.schema.shape import OBJECT_KEYWORDS, Shape

ANY_KEY = r"/[\w.-]{1,64}/"
ANY_KIND = ["string", "number", "boolean", "null", "array", "object"]
COMMA = '"," " "?'
PYTHON_RULES = {"boolean": ('"True"', '"False"'), "null": ('"None"',)}

BranchRule = Callable[[GrammarBuilder, Shape], str]
MemberRule = Callable[[str | None, Shape], str]  # the grammar of a key and its value; None stands for any key


class JsonWords(ast.NodeTransformer):
    """Lets `true`, `false` and `null` stand in a Python literal."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        value = parse_json(node.id)
        return node if value is NOT_JSON else ast.Constant(value)


def parse_literal(text: str) -> Any:
    """A value in JSON or as Python prints it, or `NOT_JSON`."""
    value = parse_json(text)
    if value is not NOT_JSON or not text.startswith(("[", "{")):
        return value
    try:
        with warnings.catch_warnings(action="ignore"):
            return parse_json(json.dumps(ast.literal_eval(JsonWords().visit(ast.parse(text, mode="eval")))))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return NOT_JSON


def literal_rule(grammar: GrammarBuilder, branch: Shape) -> str:
    """JSON, or Python's word for the same value."""
    in_python = [rule for kind, rules in PYTHON_RULES.items() if branch.is_plain(kind) for rule in rules]
    return grammar.either(grammar.json(branch.standalone()), *in_python)


def any_branch_rule(grammar: GrammarBuilder, shape: Shape, notation: str, branch_rule: BranchRule) -> str:
    """A value that matches any branch of the schema, in a notation whose values nest."""

    def build() -> str:
        known = shape if shape.constraints else shape.child({"type": ANY_KIND})
        return " | ".join(branch_rule(grammar, branch) for branch in known.branches() or [known])

    return grammar.recursive(f"{notation} {id(shape.root)} {to_json(shape.schema)}", build)


def python_rule(grammar: GrammarBuilder, shape: Shape) -> str:
    """A value as Python prints it, or as JSON."""
    return any_branch_rule(grammar, shape, "python", _python_branch_rule)


def _python_branch_rule(grammar: GrammarBuilder, shape: Shape) -> str:
    def member(key: str | None, value: Shape) -> str:
        name = python_rule(grammar, shape.child({"type": "string"} if key is None else {"const": key}))
        return f'{name} ":" " "? {python_rule(grammar, value)}'

    keywords = shape.keywords
    if not shape.constraints:
        return python_rule(grammar, shape)
    if keywords.lark:
        return grammar.lark_in_quotes(keywords.lark)
    if shape.is_object:
        return f'"{{" {members_rule(grammar, shape, member, COMMA)} "}}"'
    if is_plain_list(shape):
        return f'"[" {items_rule(shape, python_rule(grammar, shape.child(keywords.items)), COMMA)} "]"'
    # Whole lexemes, since llguidance cannot keep two JSON schemas open at once.
    if shape.is_text:
        length = f"{{{keywords.min_length},{'' if keywords.max_length is None else keywords.max_length}}}"
        return " | ".join(rf"/{quote}([^{quote}\\\x00-\x1f]|\\[\\{quote}nrt]){length}{quote}/" for quote in "'\"")
    if shape.choices and all(isinstance(choice, str) and choice.isprintable() for choice in shape.choices):
        return " | ".join(grammar.literal(spell(choice)) for choice in shape.choices for spell in (repr, to_json))
    return literal_rule(grammar, shape)


def parameters_of(schema: Schema) -> Shape:
    whole = Shape(schema, schema)
    branches = whole.branches()
    return branches[0] if len(branches) == 1 else whole


def arguments_rule(grammar: GrammarBuilder, tool: str, schema: Schema, member: MemberRule, separator: str = "") -> str:
    variants = [parameters_of(variant) for variant in required_variants(schema)]
    for parameters in variants:
        if not parameters.is_object:
            cause = ", ".join(sorted(parameters.constraints - OBJECT_KEYWORDS)) or "type or required"
            raise ChatError(
                f"This model writes a tool's arguments one by one, so a call to {tool!r} cannot be held to {cause} "
                "at the top of its parameters. Describe them as an object with properties, or leave `strict` out."
            )
    return grammar.either(*(members_rule(grammar, parameters, member, separator) for parameters in variants))


def members_rule(
    grammar: GrammarBuilder, shape: Shape, member: MemberRule, separator: str = "", *, sort: bool = False
) -> str:
    """The grammar of an object's members, in the schema's order or sorted."""
    keywords = shape.keywords
    if not keywords.properties and keywords.additional_properties is not False:
        rule = grammar.either(member(None, shape.child(keywords.additional_properties)))
        return f"({rule} ({separator} {rule})*)?"
    keys = sorted(keywords.properties, key=str.lower) if sort else list(keywords.properties)
    rules = {key: grammar.either(member(key, shape.child(keywords.properties[key]))) for key in keys}
    if not separator:
        return " ".join(rule if key in keywords.required else rule + "?" for key, rule in rules.items()) or '""'
    # Both stand for the keys from here on: `leading` if none came before, and `following` if one did.
    leading = following = '""'
    for key, rule in reversed(rules.items()):
        is_optional = key not in keywords.required
        leading = grammar.either(f"{rule} {following}", *([leading] if is_optional else []))
        following = grammar.either(f"{separator} {rule} {following}", *([following] if is_optional else []))
    return leading


def items_rule(shape: Shape, item: str, separator: str = "") -> str:
    """The grammar of a list's items. The list may hold at least one."""
    keywords = shape.keywords
    fewest_more = max(keywords.min_items - 1, 0)
    most_more = "" if keywords.max_items is None else keywords.max_items - 1
    more = "" if most_more == 0 else f"({separator} {item}){{{fewest_more},{most_more}}}"
    return f"({item} {more}){'' if keywords.min_items else '?'}"


def is_plain_list(shape: Shape) -> bool:
    return shape.is_plain("array", "items", "minItems", "maxItems") and shape.keywords.max_items != 0
