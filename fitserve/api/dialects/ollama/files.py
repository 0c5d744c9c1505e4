"""What a model's files say of it, in Ollama's terms. It takes no worker."""

import asyncio
import hashlib
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from fitserve.chat.formats.reasoning import known_tags_in
from fitserve.models.errors import ModelError
from fitserve.models.gguf import Header, read_first_keys, read_header
from fitserve.models.names import shards
from fitserve.planning.spec import files_id
from fitserve.protocol.file_stamps import stamps_of
from fitserve.supervisor.interface import Description

# The values of `general.file_type`.
FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S", 12: "Q3_K_M",
    13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS",
    21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S",
    29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0", 37: "TQ2_0", 38: "MXFP4", 39: "NVFP4",
    40: "Q1_0", 41: "Q2_0", 42: "F8_E4M3",
}  # fmt: skip
INFILL_KEYS = ("tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id")
THINKING_VARIABLES = ("enable_thinking", "reasoning_effort")


class OllamaDetails(Struct):
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str
    format: str = "gguf"
    parent_model: str = ""


class Files:
    """A model whose files are broken or not yet downloaded has empty values. One whose files were not read has few."""

    def __init__(self, description: Description) -> None:
        """It blocks."""
        self._located = located = description.located
        self._projector: Header | None = None
        headers: list[Header] = []
        if located:
            with suppress(ModelError):
                headers = [read_header(path) for path in shards(Path(located.files.model))]
                self._projector = read_header(Path(located.files.projector)) if located.files.projector else None
        stamps = list(filter(None, located.files.stamps.values())) if located else []
        identity = located.files_id if located else description.spec.id
        if not located and (path := description.spec.found_at):
            with suppress(ModelError):
                headers = [read_first_keys(path)]
            stamps = list(filter(None, stamps_of(map(str, shards(path))).values()))
            identity = files_id(path, description.spec.lora)

        self.size = sum(stamp.size for stamp in stamps)
        self.modified_at = datetime.fromtimestamp(max((stamp.modified for stamp in stamps), default=0) / 1e9, UTC)
        self.digest = hashlib.sha256(identity.encode()).hexdigest()
        self.architecture = headers[0].architecture if headers else ""
        self.chat_template = description.spec.chat_template or (headers[0].chat_template if headers else "")
        self.parameters = sum(header.parameters for header in headers)
        self.keys = {**headers[0].metadata, "general.parameter_count": self.parameters} if headers else {}

    @classmethod
    async def of(cls, description: Description) -> "Files":
        return await asyncio.to_thread(cls, description)

    def number(self, key: str) -> int:
        """The value of one of the architecture's keys, or 0."""
        value = self.keys.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) else 0

    @property
    def details(self) -> OllamaDetails:
        size = f"{self.parameters / 1e9:.1f}B" if self.parameters >= 1e9 else f"{self.parameters / 1e6:.2f}M"
        if not self.parameters:
            size = str(self.keys.get("general.size_label", ""))
        file_type = self.keys.get("general.file_type")
        quantization = FILE_TYPES.get(file_type, "unknown") if isinstance(file_type, int) else "unknown"
        return OllamaDetails(self.architecture, [self.architecture], size, quantization)

    @property
    def capabilities(self) -> list[str]:
        if self._located and self._located.task != "text":
            return [self._located.task]
        projector_keys = self._projector.metadata if self._projector else {}
        template = self.chat_template
        can = {
            "completion": True,
            "tools": True,  # a template that has no format for them gets the generic one
            "insert": any(key in self.keys for key in INFILL_KEYS),
            "vision": projector_keys.get("clip.has_vision_encoder"),
            "audio": self._located and self._located.hears_audio,
            "thinking": known_tags_in(template) is not None or any(name in template for name in THINKING_VARIABLES),
        }
        return [capability for capability, has_it in can.items() if has_it]
