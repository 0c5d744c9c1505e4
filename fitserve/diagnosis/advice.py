"""What to change after a failure. A cause's advice is in `fit/causes.py`, but the device or the words may say more."""

import re

from fitserve.diagnosis.rules.explain_only import XID_HARDWARE, xid
from fitserve.diagnosis.rules.not_memory import plain_error_in
from fitserve.fit.causes import CONTEXT, DEVICES, LAYERS, UBATCH, Cause, Failure
from fitserve.fit.memory import HOST

WEIGHTS_ON_HOST = (
    "The model did not fit in host memory. Use a smaller quantization, put more of it on a GPU with "
    f"{LAYERS}, or let it page from disk with --load-mode mmap (llama.cpp: also --no-repack, Ollama: use_mmap)."
)
EXPERT_CACHE = "The cache of experts did not fit. Lower --moe-cache (llama.cpp: --moe-cache-mib)."
RUNTIME_ON_HOST = f"Host memory ran out. Free some RAM, set --max-ram, or lower {UBATCH} and {CONTEXT}."
BAD_HARDWARE = (
    "The GPU left the bus, or its memory or links are faulty. No setting causes this. Reset the card or reboot, and "
    f"check its power, slot and cooling. Until then, leave it out with {DEVICES}."
)
HARDWARE_SIGNS = re.compile(f"{xid(*XID_HARDWARE)}|fallen off the bus|lost from bus|uncorrectable ecc", re.IGNORECASE)
NOT_MEMORY = "This is not a lack of memory."

# Failures of fitserve's worker that have no cause of their own, by their words.
WORKER_TROUBLES = {
    "the worker hung": "The worker made no progress, and was ended. If it was only slow, raise --hang-seconds. If not, "
    "look for a GPU reset in `dmesg | fitserve explain`, and for whatever froze the process.",
    "the worker was killed, with no sign": "Something outside fitserve killed the worker, and the host was not short "
    "of RAM. Look in the system's log for who sent SIGKILL.",
    "the worker exited with": "The worker crashed, and its last words name no cause. Run fitserve with --verbose and "
    "read the lines before the crash. If it recurs, report it with the output of `fitserve check --json`.",
}


def advice(failure: Failure) -> str:
    on_host = (failure.device or "").startswith(HOST)
    if failure.cause is Cause.WEIGHTS and "moe cache" in failure.words.lower():
        return EXPERT_CACHE
    if failure.cause is Cause.WEIGHTS and on_host:
        return WEIGHTS_ON_HOST
    if failure.cause is Cause.RUNTIME_OOM and on_host:
        return RUNTIME_ON_HOST
    if failure.cause is Cause.DEVICE_LOST and HARDWARE_SIGNS.search(failure.words):
        return BAD_HARDWARE
    if failure.cause is Cause.NOT_MEMORY and (plain := plain_error_in(failure.words)):
        return f"{NOT_MEMORY} {plain.advice}"
    if failure.cause is Cause.UNKNOWN:
        for words, text in WORKER_TROUBLES.items():
            if words in failure.words:
                return text
    return failure.cause.row.advice
