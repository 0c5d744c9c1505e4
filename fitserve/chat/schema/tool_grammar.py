"""Rewrite a custom tool's Lark grammar, so that it can stand inside the grammar of a whole answer.

Where the model writes the tool's text as a JSON string, every regex is also rewritten to match JSON's escapes.
"""

import graphlib
import json
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from fitserve.chat.conversation import ChatError

STRING = r'"(?:[^"\\\n]|\\.)*"'
LEXEME = re.compile(
    rf"""(?P<comment>(?://|\#)[^\n]*)
    |(?P<range>(?P<first>{STRING})\s*\.\.\s*(?P<last>{STRING}))
    |(?P<string>(?P<quoted>{STRING})(?P<any_case>i\b)?)
    |(?P<regex>/(?P<pattern>(?:[^/\\]|\\.)+)/(?P<flags>[imsux]*))
    |(?P<imports>%import\s+common(?:\.(?P<one>\w+)(?:\s*->\s*(?P<alias>\w+))?|\s*\((?P<several>[^)]*)\)))
    |(?P<foreign>%(?!ignore\b)\w+|<[^<>\s]+>|@\w+)
    |(?P<label>->\s*[\w-]+)
    |(?P<head>^[ \t]*[?!]*(?P<defined>[A-Za-z_][\w-]*)(?P<options>\[[^\]\n]*\])?\s*:)
    |(?P<name>%?[A-Za-z_][\w-]*)""",
    re.VERBOSE | re.MULTILINE,
)
# Those of Lark's common terminals that hold a character which JSON escapes. llguidance supplies the others.
COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"(?:\\.|[^"\\])*"',
    "SH_COMMENT": r"#.*",
    "CPP_COMMENT": r"\/\/.*",
    "SQL_COMMENT": r"--.*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
}


def lark_for_regex(pattern: str) -> str:
    """A Lark grammar of the texts that match the regex from start to end."""
    unanchored = re.sub(r"^\^|(?<!\\)((?:\\\\)*)\$$", lambda anchor: anchor[1] or "", pattern)
    escaped = re.sub(r"(?s)\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), unanchored)
    return f"start: /{escaped or '(?:)'}/"


def literal_pattern(text: str) -> str:
    """A regex that matches exactly this text."""
    return "".join(char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}" for char in text)


class ToolGrammar:
    """A client's Lark grammar. It is regular if it has no recursion, no options and no `%ignore`."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.is_regular = True
        uses: dict[str, set[str]] = {}  # by a rule's name, the names in its body
        defining = ""
        for found in LEXEME.finditer(source):
            if found["foreign"]:
                raise ChatError(f"{found[0][:40]} is not supported. Use rules, strings, regexes and %import common.")
            defining = found["defined"] or defining
            if found["name"]:
                uses.setdefault(defining, set()).add(found[0])
            if found["options"] or found[0] == "%ignore":
                self.is_regular = False
        try:
            graphlib.TopologicalSorter(uses).prepare()
        except graphlib.CycleError:
            self.is_regular = False

    def as_terminals(self, prefix: str, respell: Callable[[str], str] = str) -> str:
        """Define a regular grammar as the one terminal `{prefix}_0`, which no lexer can misread."""
        numbers = {"start": 0}
        return self._rewritten(respell, lambda name: f"{prefix}_{numbers.setdefault(name, len(numbers))}")

    def nested(self, respell: Callable[[str], str] = str) -> str:
        return f"%lark {{\n{self._rewritten(respell, str)}\n}}"

    def _rewritten(self, respell: Callable[[str], str], rename: Callable[[str], str]) -> str:
        """Every string and range becomes a regex, and every regex passes through `respell`."""

        def imported(name: str, alias: str | None = None) -> str:
            ours = rename(alias or name)
            return f"{ours}: /{respell(COMMON[name])}/" if name in COMMON else f"%import common.{name} -> {ours}"

        def regex(pattern: str) -> str:
            return f"/{respell(pattern)}/"

        def rewrite(found: re.Match[str]) -> str:
            match found.lastgroup:
                case "range":
                    return regex(f"[{_pattern_of(found['first'])}-{_pattern_of(found['last'])}]")
                case "string":
                    return regex(f"(?{found['any_case'] or ''}:{_pattern_of(found['quoted'])})")
                case "regex":
                    return regex(f"(?{found['flags']}:{found['pattern']})")
                case "imports" if found["one"]:
                    return imported(found["one"], found["alias"])
                case "imports":
                    return "\n".join(map(imported, re.findall(r"\w+", found["several"])))
                case "head":
                    return f"{rename(found['defined'])}{found['options'] or ''}:"
                case "name":
                    return rename(found[0])
            return ""

        return LEXEME.sub(rewrite, self._source)


def _pattern_of(lark_string: str) -> str:
    as_json = re.sub(r"\\(x|.)", lambda found: {"x": r"\u00", "'": "'"}.get(found[1], found[0]), lark_string)
    return literal_pattern(json.loads(as_json, strict=False))


ESCAPED = '"\\' + "".join(map(chr, range(32)))
PIECE = re.compile(
    r"""(?P<opening>\((?:\?(?:P?<\w+>|(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?(?P<end>[:)])))?)
    |(?P<closing>\))
    |(?P<plain>\{[\d, ]*\}|\\[AzbB]|[|*+?^$])
    |\[\^?\]?(?:\\.|\[\^?(?:\\.|[^\]\\])*\]|[^\]\\])*\]
    |\\(?:[xuUpP]\{[^}]*\}|x\w{2}|u\w{4}|U\w{8}|[pP]\w|.)
    |.""",
    re.VERBOSE | re.DOTALL,
)


def escape_for_json(pattern: str, *, one_of_several: bool = False) -> str:
    """Rewrite a regex so that it matches its texts as they stand between JSON's quotes.

    `one_of_several` is for a grammar of several terminals. The lexer never backtracks, so it could not end one terminal
    at the backslash that begins the next. There, control characters stand unescaped, and a class that has no quote
    loses its backslash too.
    """
    dotall = [False]  # for every open group, whether the flag `s` is on
    pieces = []
    for piece in PIECE.finditer(pattern):
        if piece["opening"]:
            is_on = "s" in (piece["on"] or "") or (dotall[-1] and "s" not in (piece["off"] or ""))
            if piece["end"] == ")":  # `(?s)` opens no group, and changes the one that it is in
                dotall[-1] = is_on
            else:
                dotall.append(is_on)
        elif piece["closing"] and len(dotall) > 1:
            dotall.pop()

        if piece.lastgroup:  # syntax, which matches no character
            pieces.append(piece[0])
        elif piece[0] == ".":
            pieces.append(_escape_character(r"[\s\S]" if dotall[-1] else r"[^\n]", one_of_several))
        else:
            pieces.append(_escape_character(piece[0], one_of_several))
    return "".join(pieces)


@lru_cache(maxsize=1024)
def _escape_character(one_of: str, one_of_several: bool) -> str:
    """Rewrite a regex for one character, such as a class."""
    allowed = _first_bytes(one_of)
    needs_escape = '"\\' if one_of_several else ESCAPED
    escaped = [character for character in needs_escape if ord(character) in allowed]
    if not escaped:
        return one_of
    others = f"[{one_of}--[{literal_pattern(''.join(escaped))}]]"
    if one_of_several and escaped == ["\\"] and len(allowed) > 1:
        return others
    escapes = [literal_pattern(json.dumps(character)[1:-1]) for character in escaped]
    return f"(?:{'|'.join([others, *escapes])})"


def _first_bytes(one_of: str) -> set[int]:
    """The bytes that a match can start with. llguidance is asked, since its classes are Rust's and not Python's."""
    from llguidance import LLMatcher

    bias = LLMatcher(_byte_tokenizer(), f"start: /{one_of}/", log_level=0).compute_logit_bias()
    return {byte for byte in range(256) if bias[byte]}


@cache
def _byte_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
