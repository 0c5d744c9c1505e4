"""The most that one request may hold. Each is well above real use."""

MIB = 2**20

BODY_BYTES = 64 * MIB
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
EMBEDDING_INPUTS = 2048
