"""Run a Hugging Face chat template in jinja2's sandbox, keeping track of which text is the template's own."""

import json
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import make_attrgetter
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from fitserve.chat.conversation import ChatError
from fitserve.chat.render.trusted_text import concat, mask_of, mask_of_argument, trusted, with_formatted_mask


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class OwnList(list[Any]):
    """A list that a template has made itself, and so may change."""


class TrackingSandbox(ImmutableSandboxedEnvironment):
    """Joins and formats strings so that their characters keep their trust."""

    concat = staticmethod(concat)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        changes_own_list = isinstance(obj, OwnList) and attr in ("append", "pop")
        return changes_own_list or super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        format_text = super().wrap_str_format(value)
        if format_text is None:
            return None
        format_mask: Any = super().wrap_str_format(str.__str__(mask_of(value.__self__)).format)

        def format_both(*values: Any, **named: Any) -> str:
            masks = [mask_of_argument(item) for item in values]
            named_masks = {name: mask_of_argument(item) for name, item in named.items()}
            return with_formatted_mask(format_text(*values, **named), lambda: format_mask(*masks, **named_masks))

        return format_both


class TrustLiterals(NodeTransformer):
    """Turns a template's strings into trusted variables, because a compiled constant can only be a plain `str`."""

    def __init__(self) -> None:
        self.literals: dict[str, str] = {}

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return self._variable(node.value, node) if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        return self._variable(node.data, node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        """Turn `a ~ b` into `[a, b] | join`, which is tracked."""
        self.generic_visit(node)
        return nodes.Filter(nodes.List(node.nodes), "join", [], [], None, None, lineno=node.lineno)

    def visit_List(self, node: nodes.List) -> nodes.Expr:
        self.generic_visit(node)
        return node if node.items else nodes.Filter(node, "own_list", [], [], None, None, lineno=node.lineno)

    def _variable(self, text: str, node: nodes.Node) -> nodes.Name:
        name = f"_literal_{len(self.literals)}"
        self.literals[name] = trusted(text)
        return nodes.Name(name, "load", lineno=node.lineno)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja2's own filter, this escapes no HTML and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _join(items: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    if attribute is not None:
        items = map(make_attrgetter(SANDBOX, attribute), items)
    return concat([str(d)]).join(map(str, items))


def _replace(text: Any, old: Any, new: Any, count: int | None = None) -> str:
    return concat([str(text)]).replace(str(old), str(new), -1 if count is None else count)


HELPERS = {"raise_exception": _raise_exception, "strftime_now": lambda layout: datetime.now().strftime(layout)}
# The optimizer only slows compiling: it folds constants, and the strings have all become variables.
SANDBOX = TrackingSandbox(
    trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, GenerationTag]
)
SANDBOX.globals.update(HELPERS)
# jinja2's `safe` would make later concatenations escape HTML.
SANDBOX.filters.update(
    tojson=_to_json, from_json=json.loads, fromjson=json.loads, join=_join, replace=_replace, safe=str, own_list=OwnList
)


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        transformer = TrustLiterals()
        try:
            tree = transformer.visit(SANDBOX.parse(source))
            self._template = SANDBOX.from_string(tree.set_environment(SANDBOX))
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise ChatError(
                f"The model's chat template does not compile (line {getattr(error, 'lineno', 1)}: {error}). "
                "Give the model another template in the configuration."
            ) from error
        self._literals = transformer.literals

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, **self._literals})
        except Exception as error:  # a template is a program, and can fail in any way
            raise ChatError(f"The model's chat template refused this conversation: {str(error)[:500]}") from error
