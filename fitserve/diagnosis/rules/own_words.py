"""How fitserve itself words a failure: in its log, its termination log and its commands' errors."""

from fitserve.diagnosis.rules.rule import Role, Rule, rules, verdicts
from fitserve.fit.causes import Cause
from fitserve.fit.memory import HOST

MIB = r"(?P<mib>\d[\d,]{0,20}) mib"
DEVICE = r'(?P<device>[^\s;,"\\]{1,100})'  # a node's is HOST:PORT/0
ON_DEVICE = rf"(?: on {DEVICE})?"
NOTHING_FITS = r"nothing fits: even context [^\n]{1,80} gpu layers need "

OWN_WORDS = (
    *(
        Rule(Role.VERDICT, rf"could not allocate (?:{MIB} for )?{cause.row.buffer}{ON_DEVICE}", cause)
        for cause in Cause
        if cause.row.buffer
    ),
    *verdicts(Cause.RUNTIME_OOM, rf"ran out of memory{ON_DEVICE} while computing"),
    *verdicts(Cause.GUESSES, rf"ran out of memory{ON_DEVICE} in a step with many guessed tokens"),
    *verdicts(Cause.SPILL, r"is over its size, and its driver is using slow system memory"),
    *verdicts(Cause.BAD_OUTPUT, r"output is not finite \(nan or infinity\)"),
    *verdicts(Cause.RPC, r"a node is gone"),
    *verdicts(
        Cause.OOM_KILLED,
        r"the worker was killed for memory",
        r"the worker keeps dying while loading",
        r"the server was killed while (?:loading|memory was nearly full)",
        r"was killed, most likely for lack of memory",
        device=HOST,
    ),
    *rules(Role.GAVE_UP, rf"{NOTHING_FITS}{MIB} more of ram", cause=Cause.ESTIMATE, device=HOST),
    *rules(Role.GAVE_UP, rf"{NOTHING_FITS}[\d,]{{1,20}} mib more than the largest", cause=Cause.BUFFER_LIMIT),
    *rules(
        Role.GAVE_UP,
        rf"{NOTHING_FITS}(?:{MIB} more on {DEVICE})?",
        r"has no room for the driver's context",
        r"no card has room to offer",
        r"the card has less room than it seemed",
        cause=Cause.ESTIMATE,
    ),
    *rules(
        Role.GAVE_UP,
        r"is not a gguf file",
        r"is a diffusion or encoder-decoder model",
        r"the engine refuses these settings",
        r"the driver refuses \S{1,100} \(",
        r"min-context is [\d,]{1,20}, but",
        r"cannot serve (?:ollama|lm studio)'s ",
        cause=Cause.NOT_MEMORY,
    ),
    *rules(
        Role.GAVE_UP,
        r"the worker (?:hung|exited with|was killed, with no sign)",
        r"the engine used an instruction that this cpu lacks",
        cause=Cause.UNKNOWN,
    ),
)
