"""Read a custom tool's Lark grammar, so that it can be written into the grammar of a whole answer."""

import graphlib
import json
import re
from collections.abc import Callable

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
    pattern = re.sub(r"^\^|(?<!\\)((?:\\\\)*)\$$", lambda anchor: anchor[1] or "", pattern)
    escaped = re.sub(r"(?s)\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern)
    return f"start: /{escaped or '(?:)'}/"


def literal_pattern(text: str) -> str:
    return "".join(each if each.isalnum() or not each.isascii() else f"\\x{ord(each):02x}" for each in text)


class Lark:
    def __init__(self, source: str) -> None:
        self._source = source
        uses: dict[str, set[str]] = {}
        defining, self.is_regular = "", True
        for found in LEXEME.finditer(source):
            if found["foreign"]:
                raise ChatError(f"{found[0][:40]} is not supported. Use rules, strings, regexes and %import common.")
            defining = found["defined"] or defining
            if found["name"]:
                uses.setdefault(defining, set()).add(found[0])
            self.is_regular &= not found["options"] and found[0] != "%ignore"
        try:
            graphlib.TopologicalSorter(uses).prepare()
        except graphlib.CycleError:
            self.is_regular = False

    def as_terminals(self, prefix: str, respell: Callable[[str], str] = str) -> str:
        """For a regular grammar: lines that define it as the one terminal `{prefix}_0`, which no lexer can misread."""
        numbers = {"start": 0}
        return self._rewritten(respell, lambda name: f"{prefix}_{numbers.setdefault(name, len(numbers))}")

    def nested(self, respell: Callable[[str], str] = str) -> str:
        return f"%lark {{\n{self._rewritten(respell, str)}\n}}"

    def _rewritten(self, respell: Callable[[str], str], rename: Callable[[str], str]) -> str:
        """Every string and range becomes a regex, and every regex passes through `respell`."""

        def imported(name: str, alias: str | None = None) -> str:
            ours = rename(alias or name)
            return f"{ours}: /{respell(COMMON[name])}/" if name in COMMON else f"%import common.{name} -> {ours}"

        def rewrite(found: re.Match[str]) -> str:
            match found.lastgroup:
                case "range":
                    return f"/{respell('[' + _pattern_of(found['first']) + '-' + _pattern_of(found['last']) + ']')}/"
                case "string":
                    return f"/{respell('(?' + (found['any_case'] or '') + ':' + _pattern_of(found['quoted']) + ')')}/"
                case "regex":
                    return f"/{respell('(?' + found['flags'] + ':' + found['pattern'] + ')')}/"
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


def _pattern_of(quoted: str) -> str:
    as_json = re.sub(r"\\(x|.)", lambda found: {"x": r"\u00", "'": "'"}.get(found[1], found[0]), quoted)
    return literal_pattern(json.loads(as_json, strict=False))
