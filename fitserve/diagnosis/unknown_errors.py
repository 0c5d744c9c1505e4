"""Find the errors that no rule knows, by their form.

A word such as "error" counts unless its line is a warning or news, quotes someone, or says something that is known.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from fitserve.diagnosis.rules.rule import Role

# Limits for one block, which bound the time that it can take.
MOST_FOUND = 6
MOST_SUSPECTS = 4096
MOST_HARMLESS = 256

LEVEL_REACH = 1000  # how far before a sign its line's level may stand
REACH = 200  # how far from a sign the rest of its message may stand

RolesIn = Callable[[bytes], Collection[Role]]  # of the rules that match in a piece of lower-case text
NEWS = frozenset({Role.PROGRESS, Role.STARTED, Role.BACKEND, Role.DETAIL})


class Sign(NamedTuple):
    """A word or a form that suggests an error."""

    cue: bytes  # the pattern starts with it
    pattern: re.Pattern[bytes]
    role: Role
    is_level: bool  # a wrapper may put it before every line, healthy ones too


def _sign(cue: str, rest: str, role: Role = Role.ERROR, *, is_level: bool = False) -> Sign:
    return Sign(cue.encode(), re.compile((re.escape(cue) + rest).encode(), re.MULTILINE), role, is_level)


def _after_function_name(words: str) -> Sign:
    """Prose uses these words too, but a log has them right after a function's name."""
    return _sign(words, rf"(?<=: {re.escape(words)}) ", Role.MINOR_ERROR)


_NO_ERROR = r'(?![ \\"]*(?:[-+]?\d*[.,]\d|0\b|\d{3}: |none\b|null\b|false\b|<nil>|success|no error|"(?![^,}\s])))'
# A shell or a library may print these with no word such as "error".
SYSTEM_ERRORS = (
    "address already in use",
    "command not found",
    "could not resolve host",
    "no space left on device",
    "no such file or directory",
    "permission denied",
    "port is already allocated",
    "too many open files",
    "unknown flag",
    "unrecognized option",
)
ENGINE_LEVEL = _sign("e ", r"(?:(?<=\.\d{3} e )|(?:(?<=^e )|(?<=[\d:|] e ))(?=[\w ()]{2,60}: ))", is_level=True)
SIGNS = (
    ENGINE_LEVEL,
    _sign("err", r"(?<![a-z_<'/.-]err)(?:or|o)?(?=[\]*\s\\\"]|: \d{3}: )", is_level=True),
    _sign("error", rf'(?<![_-]error)\\?"?[:=]{_NO_ERROR}'),
    _sign("error", r"(?<![a-z] error)(?<![\w-]error) (?:\w+ing|while|in|from|at|on|code)\b(?=[^\n]{0,100}:)"),
    _sign("exception", r"(?::| in (?:thread|asgi)| 0x|(?<=floating point exception))"),
    _sign("fatal", r"(?::|(?<=level=fatal))"),
    _sign("bus error", r"\b"),
    _sign("aborted", r"(?:(?<=^aborted)|(?<=\d aborted))(?=\r?$|  )"),
    _sign("double free", r" (?:or corruption|detected)"),
    _sign(".c", r"(?:pp|uh?|c)?:\d+: (?!warning|note)"),  # as an abort begins
    _sign("failed", r'(?:(?<=^failed)|(?<=[:\]|] failed)|(?<=\d failed)|(?<="failed)) (?:to|with) ', Role.MINOR_ERROR),
    _sign("failed", r'(?<!\d failed)(?::(?! ?0\b)|!| \(| with | for |\.?(?=[\r"]|$))', Role.MINOR_ERROR),
    *map(_after_function_name, ("cannot", "can't", "could not", "couldn't", "unable to", "invalid", "unsupported")),
    *(_sign(words, "", Role.MINOR_ERROR) for words in SYSTEM_ERRORS),
)

# What the engine gets past by itself, and says without the level of a warning or with none at all.
_HARMLESS = re.compile(
    "|".join(
        (
            r"retry|skipping|ignor(?:ing|ed)|fall(?:ing |s )?back|disabling|\busing \w+(?: \w+)? instead",
            r"using (?:staging|generic|host|cudamemgetinfo)|staying on tcp|returning 0/0|for async uploads",
            r"failed to find (?:a memory slot|free space|(?:a )?kv cache slot|(?:\d+ )?available cells|ggml_backend_)",
            r"failed to prepare (?:\w+ ){0,2}ubatch|failed to decode, ret = [12]\b",
            r"failed to (?:m(?:un)?lock|virtual(?:un)?lock|set (?:\w+ )?(?:priority|affinity)|create symlink)",
            r"[fm]advise|prefetchvirtualmemory|to fit params|failed to (?:measure the|get) memory",
            r"failed to (?:load prompt from cache|restore (?:state|kv cache)|truncate tokens)",
            r"cannot (?:meet free memory|decode batches|reuse graph|reallocate multi)|graph update failed",
            r"failed to (?:register [^\n]{0,20} of pinned|enumerate|disable thread)",
            r"load_(?:best|backend): failed to load|head (?:failed|invalid)[^\n]{0,40}404|context canceled",
            r"nvmldeviceget\w+ failed",
        )
    ).encode()
)
_ERROR_LEVEL = re.compile(rb"E |ERR(?:OR|O)?\b|[Ee]rror: \d{3}: |error(?<=level=error)|error\](?<=\[error\])")
_LEVELS = re.compile(
    rb"(?P<low>\b(?:INFO?|WARN(?:ING)?|WRN|DEBUG|DBG|TRACE|VERB)\b|(?:^|(?<=[\d:|] ))[IWD] |\b[Ww]arning:"
    rb"|level=(?:info|warn|debug|trace)|\bkernel: |\[ *\d+\.\d{6}\] |^\[\w{3} \w{3} [ \d:]{16}\] )"
    rb"|\b(?:ERR(?:OR|O)?|FATAL|stderr)\b|(?:^|(?<=[\d:|] ))E "
)
_QUOTES = re.compile(
    rb"\b(?:prompt|user|assistant|system|question|answer|content|metadata|template|token)s? ?:|(?:^|[:| ] |\")>+ "
    rb"|\{[{%]|<\||\[inst\]|\b(?:general|tokenizer)\.\w+"
)
_TROUBLE = re.compile(rb"invalid|unsupported|unexpected|missing|wrong|not (?:found|supported)|: unknown|fail|must ")
_FORWARDED = re.compile(rb"rror: \d{3}: +(?:\w+ +){0,2}\w+(?:\(\))?: ")


def unknown_errors(
    text: bytes, lowered: bytes, phrases: bytes, span: range, roles_in: RolesIn
) -> Iterator[tuple[Role, re.Match[bytes]]]:
    """The last few errors that start in `span` of a block, the latest first."""
    suspects = [
        (match, sign)
        for sign in SIGNS
        if sign.cue in phrases
        for match in deque(sign.pattern.finditer(lowered, span.start), MOST_SUSPECTS)
        if match.start() in span and (not sign.is_level or _ERROR_LEVEL.match(text, match.start()))
    ]
    harmless: set[bytes] = set()  # without digits, since logs repeat themselves
    found = 0
    suspects.sort(key=lambda suspect: -suspect[0].start())
    for match, sign in suspects[:MOST_SUSPECTS]:
        earlier, _, before = text[max(0, match.start() - LEVEL_REACH) : match.start()].rpartition(b"\n")
        after = text[match.start() : match.start() + REACH].partition(b"\n")[0]
        previous = earlier.rpartition(b"\n")[2] if sign is ENGINE_LEVEL else b""
        key = b"\n".join((previous, before, after)).translate(None, b"0123456789")
        if key in harmless:
            continue
        if _is_error(sign, previous, before, after, roles_in):
            found += 1
            yield sign.role, match
        else:
            harmless.add(key)
        if found == MOST_FOUND or len(harmless) == MOST_HARMLESS:
            return


def _is_error(sign: Sign, previous: bytes, before: bytes, after: bytes, roles_in: RolesIn) -> bool:
    """Judge one sign. `before` and `after` are its line, cut where it starts, and `previous` is the line above."""
    if sign.is_level and _only_wraps(sign, previous, after):
        return False
    if not sign.is_level and _has_low_level(before):
        return False
    message = (before[-REACH:] + after).lower()
    if _QUOTES.search(before.lower()) or _HARMLESS.search(message):
        return False
    # What a rule knows is left to that rule.
    if set(roles_in(message)) - NEWS:
        return False
    return not (sign.is_level and roles_in(after.lower()))


def _has_low_level(line_start: bytes) -> bool:
    """Whether the last level on the line is below that of an error."""
    levels = list(_LEVELS.finditer(line_start))
    return bool(levels and levels[-1]["low"])


def _only_wraps(sign: Sign, previous: bytes, after: bytes) -> bool:
    """Whether a level was put on a line that it does not describe. Such a line's own words are judged apart."""
    if _FORWARDED.match(after, 1) or any(level["low"] for level in _LEVELS.finditer(after[:60])):
        return True
    if sign is not ENGINE_LEVEL:
        return False
    stands_out = previous.strip() and not ENGINE_LEVEL.pattern.search(previous.lower())
    return not stands_out and not _TROUBLE.search(_QUOTES.split(after.lower())[0])
