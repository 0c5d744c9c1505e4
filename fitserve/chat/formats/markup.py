"""Markup is the text that a template writes around a call, with holes for what changes from call to call.

This module reads it from an answer, where whitespace may differ, and writes its grammar.
"""

import re
from functools import lru_cache

from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder

# The holes are noncharacters, which Unicode keeps for a program's own use.
NAME, CALL_ID, NUMBER, KEY = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
PATTERNS = {NAME: r"(?P<name>.+)", CALL_ID: r"[A-Za-z0-9_.:\-]{1,64}", NUMBER: r"[0-9]{1,4}"}
HOLES = "".join(PATTERNS)

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{2,}\]")
# A space between two words, as in `<invoke name=`, is a part of them. Any other is layout.
LAYOUT = r'(?!(?<=[\w"]) \w)\s+'
WORD_BREAK = re.compile(rf"({LAYOUT})|(?<=>)(?=<)|(?<=[^\s\[])(?=<[^\s\]])")
ID_AFTER_NAME = re.compile(rf"(?<={NAME})((?:{TAG.pattern}){CALL_ID})")  # models often leave it out
ATOM = re.compile(
    rf"[{HOLES}][\w.:/{HOLES}-]*|<[^<>\s{HOLES}]+>|\[/?[A-Z_]{{2,}}\]|\w+\n|[\w.:/=-]+|\S",
)


def words(markup: str) -> list[str]:
    """Cut markup at layout and around tags. The layout is among the words."""
    return list(filter(None, WORD_BREAK.split(markup)))


def first_word(markup: str) -> str:
    return next(iter(words(markup.lstrip())), "")


def is_marked(markup: str) -> bool:
    """Whether it has a tag, so that it cannot be ordinary text."""
    return "<" in markup or bool(TAG.search(markup))


def read_markup(reply: Reply, markup: str) -> Reading[str | None]:
    """Read the markup if it comes next, and return the tool's name in it, or "". Otherwise read nothing."""
    return reply.attempt(_read_atoms(reply, markup))


def comes_next(reply: Reply, markup: str) -> Reading[bool]:
    return (yield from reply.attempt(_read_atoms(reply, markup), keep=False)) is not None


def skip_closers(reply: Reply, markup: str) -> Reading[None]:
    """Read those of the markup's words that the model has written."""
    for word in words(markup):
        yield from read_markup(reply, word)


def _read_atoms(reply: Reply, markup: str) -> Reading[str | None]:
    name = ""
    for atom in _atoms(markup):
        yield from reply.space()
        if isinstance(atom, re.Pattern):
            filled = atom.fullmatch((yield from reply.name()))
            if not filled:
                return None
            name = filled.groupdict().get("name", name)
        elif atom.endswith(CALL_ID):
            if (yield from reply.accept(atom.removesuffix(CALL_ID))):
                yield from reply.name()
        elif not (yield from reply.accept(atom)):
            return None
    return name


@lru_cache(maxsize=512)
def _atoms(markup: str) -> list[str | re.Pattern[str]]:
    """The pieces between which a model may put whitespace: texts, and patterns for those with a hole."""
    atoms: list[str | re.Pattern[str]] = []
    for index, part in enumerate(ID_AFTER_NAME.split(markup)):
        if index % 2:
            atoms.append(part)
            continue
        for atom in ATOM.findall(part):
            pattern = "".join(PATTERNS.get(character, re.escape(character)) for character in atom)
            atoms.append(re.compile(pattern) if atom[0] in HOLES else atom)
    return atoms


def markup_rule(grammar: GrammarBuilder, markup: str, name: str = "") -> str:
    """The grammar of the markup in a call to the tool of this name."""
    rules = []
    for index, part in enumerate(ID_AFTER_NAME.split(markup)):
        rule = " ".join(_word_rule(grammar, word) for word in words(part.replace(NAME, name)))
        rules.append(f"({rule})?" if index % 2 else rule)
    return " ".join(rules) or '""'


def optional_closers_rule(grammar: GrammarBuilder, markup: str) -> str:
    """The grammar of any start of the markup. One of its words may be the token that ends the answer."""
    rule = ""
    for word in reversed(words(markup)):
        rule = f"({_word_rule(grammar, word)} {rule})?"
    return rule


def _word_rule(grammar: GrammarBuilder, word: str) -> str:
    if word.isspace():
        return grammar.layout(word)
    pieces = filter(None, re.split(f"([{CALL_ID}{NUMBER}])", word))
    return " ".join(f"/{PATTERNS[piece]}/" if piece in PATTERNS else grammar.literal(piece) for piece in pieces)
