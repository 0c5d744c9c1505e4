"""Errors that are plainly not about memory, such as a port in use, and what to do about each."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from fitserve.fit.causes import Cause, Failure


class PlainError(NamedTuple):
    signs: re.Pattern[str]
    advice: str


def _plain(*signs: str, advice: str) -> PlainError:
    return PlainError(re.compile("|".join(signs), re.IGNORECASE), advice)


BUG = _plain(
    r"met a bug in fitserve",
    r": unexpected error while \w+$",
    advice="fitserve met a bug of its own. Report it with the traceback, and the output of `fitserve check --json`.",
)
NETWORK = _plain(
    r"(?:could ?n.t|could not|failed to|unable to) resolve|no such host|name resolution|name or service not known",
    r"network is (?:unreachable|down)|no route to host|\bproxy ?(?:error|connect)|\bfrom the hub\b",
    r"\b(?:ssl|tls|x509|certificate)|\bcurl(?:_\w+\(\))?(?::| failed)|\bhttp ?error",
    r"\b(?:download|pull)\w* (?:\w+ )?failed|failed to (?:download|pull)|max retries exceeded",
    r"connection (?:refused|reset|timed out|closed)|i/o timeout|(?:read|connect) ?timeout|failed to connect to",
    advice="A connection or a download failed. Check the address, the network, and any proxy, certificate or token.",
)

# The first that matches counts, so a library or a template that is missing comes before any missing file.
PLAIN_ERRORS = (
    BUG,
    _plain(
        r"address (?:is )?already in use|eaddrinuse|only one usage of each socket address",
        r"port (?:\d+ (?:on \S+ )?)?is (?:already )?(?:in use|allocated)",
        r"(?:could ?n.t|could not|cannot|failed to|unable to) (?:bind|listen)\b(?! (?:\w+ )?buffer)",
        r"cannot assign requested address",
        advice="The server could not listen on its address. Stop the program that holds the port, or choose "
        "another port or host.",
    ),
    _plain(
        r"no space left on device|disk quota exceeded|not enough space on the disk|\benospc\b",
        advice="A disk is full. Make room on it, or keep the models on another.",
    ),
    _plain(
        r"too many open files",
        advice="The process has too many open files. Raise that limit (ulimit -n, or LimitNOFILE under systemd).",
    ),
    _plain(
        r"permission ?(?:denied|error)|operation not permitted|access is denied|read-only file system|\beacces\b",
        advice="Access was refused. Give the server's user the right to the file, folder, port or device in the error.",
    ),
    _plain(
        r"shared (?:librar|object)|undefined symbol|symbol lookup error|library not loaded|glibc(?:xx)?_[\d.]+. not",
        r"no module named|modulenotfounderror|importerror|command not found|executable file not found",
        r"exec format error",
        advice="A program, library or module is missing, or is of the wrong version. Install it, or install the "
        "server again.",
    ),
    _plain(
        r"illegal instruction(?! was encountered)|\bsigill\b|invalid opcode|0xc000001d",
        advice="The engine uses an instruction that this CPU lacks. Compile it on this machine, or install a build "
        "for an older CPU.",
    ),
    _plain(
        r"no kernel image|invalid device function|driver version is insufficient|ptx was compiled|api mismatch",
        r"the driver refuses|could not select device driver|no cuda-capable device",
        advice="The engine cannot use this GPU or its driver. Check the driver, and that the engine was built for "
        "this card and for that driver's version.",
    ),
    _plain(
        r"unknown (?:model architecture|pre-tokenizer type|(?:vision )?projector type)",
        r"unsupported (?:model )?architecture|not supported by your version",
        advice="The engine does not know this kind of model. Update the engine, or use another model.",
    ),
    _plain(
        r"jinja|template(?:syntax)?error|(?<![a-z/-])template\b(?![/-])",
        advice="The chat template failed. Correct or replace it, or change the messages that it refuses.",
    ),
    _plain(
        r"(?:unknown|unrecogni[sz]ed) (?:argument|flag|option|command|key)|invalid (?:option|choice)",
        r"invalid (?:argument|parameter)(?::| for| \")|error while handling argument|flag provided but not defined",
        r"no such option|the engine refuses these settings",
        advice="A flag or a setting was refused. Correct it; --help lists what this version takes.",
    ),
    _plain(
        r"(?:was overwritten|has changed|changed while it was read)(?:$|[;,])",
        advice="The model's file changed while it was in use. Copy a new file beside the old one, and rename it.",
    ),
    _plain(
        r"no such file|filenotfounderror|does not exist|does this file exist|(?:file|model \S+) not found",
        r"cannot find the (?:file|path)|is a directory|not a directory|\benoent\b",
        advice="A file or a model is missing. Check its path or name, and in a container its mount.",
    ),
    _plain(
        r"invalid (?:file )?magic|not within the file bounds|not a gguf file|is truncated|damaged gguf",
        r"(?:digest|checksum) mismatch|wrong checksum",
        advice="The file is damaged, cut short, or no GGUF file. Get it again.",
    ),
    NETWORK,
    _plain(
        r"\b(?:key|type|attribute|name|index|syntax|unboundlocal|zerodivision|recursion|notimplemented)error\b",
        r"\b(?:jsondecode|unicode(?:de|en)code)error\b",
        advice="The program raised a Python exception. The end of its traceback says what it tripped on: correct "
        "that input, or report the bug.",
    ),
)

_PATH = re.compile(r"(?<![\w/:])/[\w./-]+|(?<![\w.-])[\w.-]+\.gguf")
_ABOUT_MEMORY = re.compile(r"memory|bad.alloc|malloc|\boom\b|\bvram\b", re.IGNORECASE)
_CRASH = re.compile(
    r"segmentation|segfault|core dumped|ggml_assert|abort|\bsig(?:abrt|segv|bus)\b|bus error|terminate called|panic: "
    r"|process has terminated|unexpectedly stopped|while running the model|exited with signal|(?:cuda|rocm) error",
    re.IGNORECASE,
)
_REASON_OF_A_CRASH = re.compile(r"what\(\): |panic: |process has terminated: |\bsigill\b", re.IGNORECASE)
# A server says these of its own runner after any crash.
_OWN_RUNNER = re.compile(r"127\.0\.0\.1|localhost|\[::1\]|rpc error")


def refine_unknown(failure: Failure) -> Failure:
    """A failure that no rule names becomes `not_memory` where its words show that."""
    if failure.cause is Cause.UNKNOWN and is_plainly_not_memory(failure.words):
        return replace(failure, cause=Cause.NOT_MEMORY)
    return failure


def without_paths(words: str) -> str:
    """Blank out the names of files, which may say anything."""
    return _PATH.sub("FILE", words)


def plain_error_in(words: str) -> PlainError | None:
    """The first kind of plain error that the words show."""
    lines = without_paths(words).splitlines()
    return next((error for error in PLAIN_ERRORS if any(map(error.signs.search, lines))), None)


def is_plainly_not_memory(words: str) -> bool:
    """Whether the words show a plain error. One that merely stands near a crash is not its cause."""
    if _ABOUT_MEMORY.search(without_paths(words)):
        return False
    lines = words.splitlines()
    if _CRASH.search(words):
        lines = [line for line in lines if _REASON_OF_A_CRASH.search(line)]
    error = plain_error_in("\n".join(lines))
    if error is NETWORK:
        return not _OWN_RUNNER.search(words)
    return error is not None
