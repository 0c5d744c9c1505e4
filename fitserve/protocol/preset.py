"""What a served name adds to its requests. Names that differ only in this share one loaded model."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace


class Preset(Struct, frozen=True, kw_only=True):
    """Each value holds only for a request that gives none of its own."""

    system: str | None = None
    messages: tuple[tuple[str, str], ...] = ()  # the role and text of turns that open every conversation
    stop: tuple[str, ...] | None = None
    sampling: dict[str, float] = {}  # under the names of `Sampling`, and max_tokens and reasoning_budget
    template_kwargs: dict[str, Any] = {}
    prefill_assistant: bool = False

    def over(self, modelfile: "Preset") -> "Preset":
        """Fill in from an Ollama Modelfile what this one leaves unset."""
        return replace(
            self,
            system=modelfile.system if self.system is None else self.system,
            messages=modelfile.messages,
            stop=modelfile.stop if self.stop is None else self.stop,
            sampling=modelfile.sampling | self.sampling,
        )
