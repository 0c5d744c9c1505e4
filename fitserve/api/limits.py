"""The fixed limits on requests and connections. `TrafficBounds` has those that follow the machine's memory."""

MIB = 2**20

BODY_BYTES = 64 * MIB
ADMIN_BODY_BYTES = 64 * 1024
FORM_FIELDS = 256
NESTING = 100
JSON_VALUES = 4_000_000  # a decoded value takes many times the memory of its text
JSON_CONTAINERS = 250_000

SCHEMA_BYTES = 2 * MIB  # of all tools and the answer's schema together
TOOLS = 1024
CHOICES = 128  # `n` times the number of prompts
STOPS = 64
STOP_LENGTH = 1024
TOP_LOGPROBS = 20
PICTURES = 64
PICTURE_BYTES = 20 * MIB
CLIPS = 64
CLIP_BYTES = 25 * MIB
EMBEDDING_INPUTS = 2048
SEPARATE_TEXTS = 1024  # among a prompt's ids, or in `logit_bias`; each is tokenized by itself
INFILL_FILES = 256
TOKENIZED = 4_000_000  # by /tokenize, which no context bounds

HEADER_BYTES = 64 * 1024
HEADERS = 128
REQUEST_ID_BYTES = 200  # a caller's longer one is cut
PIPELINED = 16
SENDING_SECONDS = 30  # for the next 32 KiB of a request, or its end
UNREAD_SECONDS = 300
