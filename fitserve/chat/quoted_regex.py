"""Rewrite a regex so that it matches its texts as they stand between JSON's quotes."""

import json
import re
from functools import cache, lru_cache
from typing import Any

from fitserve.chat.lark import literal_pattern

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


def quoted(pattern: str, *, among_others: bool = False) -> str:
    """`among_others` is for one terminal of several. The lexer never backtracks, so it could not end one terminal at
    the backslash that begins the next. There, control characters stand unescaped, and a class that has no quote loses
    its backslash too.
    """
    dot_is_all, pieces = [False], []  # for each open group
    for piece in PIECE.finditer(pattern):
        if piece["opening"]:
            flag = "s" in (piece["on"] or "") or (dot_is_all[-1] and "s" not in (piece["off"] or ""))
            dot_is_all[len(dot_is_all) - (piece["end"] == ")") :] = [flag]
        elif piece["closing"]:
            dot_is_all = dot_is_all[:-1] or dot_is_all
        if piece.lastgroup:
            pieces.append(piece[0])
        else:
            one_of = piece[0] if piece[0] != "." else r"[\s\S]" if dot_is_all[-1] else r"[^\n]"
            pieces.append(_quoted_character(one_of, among_others))
    return "".join(pieces)


@lru_cache(maxsize=1024)
def _quoted_character(one_of: str, among_others: bool) -> str:
    allowed = _first_bytes(one_of)
    escaped = [each for each in ESCAPED if ord(each) in allowed and (each in '"\\' or not among_others)]
    if not escaped:
        return one_of
    unescaped = f"[{one_of}--[{literal_pattern(''.join(escaped))}]]"
    if among_others and escaped == ["\\"] and len(allowed) > 1:
        return unescaped
    return f"(?:{'|'.join([unescaped, *(literal_pattern(json.dumps(each)[1:-1]) for each in escaped)])})"


def _first_bytes(one_of: str) -> set[int]:
    """Asked of llguidance, whose classes are Rust's and not Python's."""
    from llguidance import LLMatcher

    bias = LLMatcher(_byte_tokenizer(), f"start: /{one_of}/", log_level=0).compute_logit_bias()
    return {byte for byte in range(256) if bias[byte]}


@cache
def _byte_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
