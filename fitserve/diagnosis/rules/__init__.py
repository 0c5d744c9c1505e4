"""What the messages of fitserve, llama.cpp, Ollama, LocalAI and the kernel mean. A new wording is a new row."""

from fitserve.diagnosis.rules.course import COURSE, HARMLESS
from fitserve.diagnosis.rules.crashes import CRASHES, UNSUPPORTED
from fitserve.diagnosis.rules.endings import ENDINGS, LOOKALIKES, SERVER_ERRORS
from fitserve.diagnosis.rules.kernel import KERNEL
from fitserve.diagnosis.rules.long_prompts import LONG_PROMPTS
from fitserve.diagnosis.rules.memory import BUFFERS, SHORTAGES
from fitserve.diagnosis.rules.own_words import OWN_WORDS

# These decide what the supervisor does about a worker. The rest serve only `explain`.
WORKER_RULES = (*HARMLESS, *COURSE, *SHORTAGES, *BUFFERS, *CRASHES, *ENDINGS)
RULES = (*LOOKALIKES, *WORKER_RULES, *LONG_PROMPTS, *KERNEL, *UNSUPPORTED, *SERVER_ERRORS, *OWN_WORDS)
