"""What the messages of fitserve, llama.cpp, Ollama, LocalAI and the kernel mean. A new wording is a new row."""

from fitserve.diagnosis.rules.explain_only import (
    KERNEL,
    LONG_PROMPTS,
    LOOKALIKES,
    OWN_MESSAGES,
    SERVER_ERRORS,
    UNSUPPORTED,
)
from fitserve.diagnosis.rules.worker import BUFFERS, CRASHES, ENDINGS, FAILED_ALLOCATIONS, HARMLESS, PROGRESS

# The order matters: of two matches that start at one place, the rule that is listed first counts.
WORKER_RULES = (*HARMLESS, *PROGRESS, *FAILED_ALLOCATIONS, *BUFFERS, *CRASHES, *ENDINGS)
RULES = (*LOOKALIKES, *WORKER_RULES, *LONG_PROMPTS, *KERNEL, *UNSUPPORTED, *SERVER_ERRORS, *OWN_MESSAGES)
