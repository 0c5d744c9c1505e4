"""Write grammars in llguidance's Lark dialect."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

from fitserve.chat.conversation import FREE_TEXT, Schema
from fitserve.chat.parse.markers import Markers
from fitserve.chat.schema.tool_grammar import ToolGrammar, escape_for_json

# Room to indent, but no run of whitespace that a small model could loop in.
JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
GAP = r"/[ \n]{1,4}/"
LARK_KEYWORD = "x-lark"  # our keyword for the grammar of a custom tool's text


def json_grammar(schema: Schema) -> str:
    return f"start: {_json(schema)}\n"


@lru_cache(maxsize=256)
def grammar_error(grammar: str) -> str:
    """Why llguidance refuses a grammar, or "" if it does not."""
    from llguidance import LLMatcher  # native code, which only an intake process runs on a client's schema

    return LLMatcher.validate_grammar(grammar)


def _json(schema: Schema) -> str:
    # Our options replace any that came with the schema, which could have keywords ignored.
    return "%json " + json.dumps({**schema, "x-guidance": JSON_OPTIONS})


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _is_token(piece: str) -> bool:
    return piece.startswith("<[")


class GrammarBuilder:
    """Collects rules. Each method returns a Lark expression to build on."""

    def __init__(self, token_ids: Mapping[str, int], control_tokens: Markers) -> None:
        self._token_ids = token_ids
        self._control_tokens = control_tokens
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self.gap = self._define("TEXT", GAP) + "?"  # a little optional whitespace

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def either(self, *alternatives: str) -> str:
        return self._define("rule", " | ".join(alternatives))

    def recursive(self, key: str, build: Callable[[], str]) -> str:
        """A rule that may be asked for again, under the same key, while it is being built."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self._lines.append(f"{name}: {build()}")
        return self._names[key]

    def json(self, schema: Schema) -> str:
        """JSON that matches the schema. For a custom tool, that is an object with its text in one string."""
        if isinstance(source := schema.get(LARK_KEYWORD), str):
            key = self.spaced("{", f'"{FREE_TEXT}":')
            return self.either(f'{key} {self.gap} {self.lark_in_quotes(source)} {self.gap} "}}"')
        return self._define("rule", _json(schema))

    def nested(self, lark: str) -> str:
        return self._define("rule", f"%lark {{\n{lark}\n}}")

    def literal(self, text: str) -> str:
        """Exactly this text, with its control tokens as tokens."""
        return " ".join(self._pieces(text)) or '""'

    def spaced(self, *texts: str) -> str:
        """These literals, with optional whitespace between them."""
        return f" {self.gap} ".join(map(self.literal, texts))

    def layout(self, sample: str) -> str:
        """Optional whitespace, with room for the sample."""
        if re.fullmatch(GAP.strip("/"), sample):
            return self.gap
        return self._define("TEXT", rf"/[ \t\n]{{1,{len(sample)}}}/") + "?"

    def text_without(self, marker: str) -> str:
        return self._define("TEXT", self._free_text(marker, 1, None)) + "?"

    def text_through(self, marker: str, shortest: int = 0, longest: int | None = None, *, without: str = "") -> str:
        """Any text, and then the marker for the first time. `without` is a start of the marker that the text lacks."""
        first, *rest = pieces = self._pieces(marker)
        if not _is_token(first):
            # The lexer never backtracks, so the text and the marker's plain start must be one terminal.
            body = self._free_text(without or marker.strip(), shortest, longest)
            return " ".join([self._define("TEXT", f"({body}) {first}"), *rest])
        if longest == 0:
            return " ".join(pieces)
        text = self._define("TEXT", self._free_text(marker, max(shortest, 1), longest))
        return " ".join([text if shortest else text + "?", *pieces])

    def lark_through(self, source: str, marker: str) -> str:
        """A text of this grammar, and then the marker."""
        lark = ToolGrammar(source)
        first, *rest = self._pieces(marker)
        if not lark.is_regular:  # its last terminal may take the whitespace that pads the marker
            closers = self.either(self.literal(marker), self.literal(marker.lstrip()))
            return f"{self._define('rule', lark.nested())} {closers}"
        text = f"{self._terminal(lark, str)} & {self._free_text(marker.strip(), 0, None)}"
        if _is_token(first):
            return " ".join([self._define("TEXT", text), first, *rest])
        return " ".join([self._define("TEXT", f"({text}) {first}"), *rest])

    def lark_in_quotes(self, source: str) -> str:
        """A text of this grammar, as a JSON string."""
        lark = ToolGrammar(source)
        quote = _string('"')
        if lark.is_regular:
            return self._define("TEXT", f"{quote} {self._terminal(lark, escape_for_json)} {quote}")
        return f"{quote} {self._define('rule', lark.nested(partial(escape_for_json, one_of_several=True)))} {quote}"

    def _terminal(self, lark: ToolGrammar, respell: Callable[[str], str]) -> str:
        prefix = f"LARK_{len(self._lines)}"
        self._lines.append(lark.as_terminals(prefix, respell))
        return f"{prefix}_0"

    def _free_text(self, marker: str, shortest: int, longest: int | None) -> str:
        """Text of a length in this range that does not hold the marker.

        A control token is ruled out as spelled-out text too, because the parser cannot tell the two apart.
        """
        spelled = re.sub(r"[\\/.+*?()|\[\]{}^$]", r"\\\g<0>", marker).replace("\n", r"\n")
        length = f"{shortest},{'' if longest is None else longest}"
        return f"/(?s:.{{{length}}})/ & ~/(?s:.*){spelled}(?s:.*)/"

    def _pieces(self, text: str) -> list[str]:
        """Cut text into Lark strings and the ids of control tokens."""
        pieces = []
        position = 0
        while position < len(text):
            start, token = self._control_tokens.find(text, position, final=True)
            if start > position:
                pieces.append(_string(text[position:start]))
            if token:
                pieces.append(f"<[{self._token_ids[token]}]>")
            position = start + len(token or "")
        return pieces

    def _define(self, kind: str, body: str) -> str:
        """Name an expression, once. Lark takes a `kind` in capitals for a terminal."""
        if body not in self._names:
            self._names[body] = f"{kind}_{len(self._names)}"
            self._lines.append(f"{self._names[body]}: {body}")
        return self._names[body]
