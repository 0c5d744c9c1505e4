"""Chat templates for a file that has none: by llama.cpp's name for one, or by the markers that show which it is."""

import json
from collections.abc import Container
from typing import NamedTuple


class TurnFormat(NamedTuple):
    markers: tuple[str, ...]  # the special tokens that a model of this format has
    openings: dict[str, str]  # of each role's turn
    closing: str
    assistant_closing: str | None = None  # where that differs

    @property
    def template(self) -> str:
        """The format as Jinja source."""
        turns = []
        for role, opening in self.openings.items():
            closing = self.assistant_closing if role == "assistant" and self.assistant_closing else self.closing
            turn = f"{literal(opening)}{{{{ message.content }}}}{literal(closing)}"
            turns.append(f"{{% if message.role == '{role}' %}}{turn}{{% endif %}}")
        prompt = f"{{% if add_generation_prompt %}}{literal(self.openings['assistant'])}{{% endif %}}"
        return f"{{% for message in messages %}}{''.join(turns)}{{% endfor %}}{prompt}"


def literal(text: str) -> str:
    """A Jinja expression that writes exactly this text."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def _for_every_role(opening: str) -> dict[str, str]:
    return {role: opening.format(role) for role in ("system", "user", "assistant")}


DEEPSEEK_USER, DEEPSEEK_ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
FORMATS = {
    "chatml": TurnFormat(("<|im_start|>", "<|im_end|>"), _for_every_role("<|im_start|>{}\n"), "<|im_end|>\n"),
    "phi3": TurnFormat(("<|user|>", "<|assistant|>", "<|end|>"), _for_every_role("<|{}|>\n"), "<|end|>\n"),
    "phi4": TurnFormat(
        ("<|im_start|>", "<|im_sep|>", "<|im_end|>"), _for_every_role("<|im_start|>{}<|im_sep|>"), "<|im_end|>"
    ),
    "llama3": TurnFormat(
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        _for_every_role("<|start_header_id|>{}<|end_header_id|>\n\n"),
        "<|eot_id|>",
    ),
    "llama4": TurnFormat(
        ("<|header_start|>", "<|header_end|>", "<|eot|>"),
        _for_every_role("<|header_start|>{}<|header_end|>\n\n"),
        "<|eot|>",
    ),
    "gemma": TurnFormat(
        ("<start_of_turn>", "<end_of_turn>"),
        {"user": "<start_of_turn>user\n", "assistant": "<start_of_turn>model\n"},
        "<end_of_turn>\n",
    ),
    "granite": TurnFormat(
        ("<|start_of_role|>", "<|end_of_role|>"),
        _for_every_role("<|start_of_role|>{}<|end_of_role|>"),
        "<|end_of_text|>\n",
    ),
    "mistral-v3": TurnFormat(("[INST]", "[/INST]"), {"user": "[INST]", "assistant": ""}, "[/INST]", "</s>"),
    "deepseek3": TurnFormat(
        (DEEPSEEK_USER, DEEPSEEK_ASSISTANT),
        {"system": "", "user": DEEPSEEK_USER, "assistant": DEEPSEEK_ASSISTANT},
        "",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    ),
}


def name_shown_by(*places: Container[str]) -> str | None:
    """The name of the one format whose markers are in all of the places, such as a vocabulary.

    A fine-tune may have its base model's markers too. So if two unrelated formats match, the answer is None.
    """
    shown = {
        name: set(turns.markers)
        for name, turns in FORMATS.items()
        if all(marker in place for marker in turns.markers for place in places)
    }
    # Phi-4's markers include ChatML's.
    fullest = [name for name, markers in shown.items() if not any(markers < others for others in shown.values())]
    return fullest[0] if len(fullest) == 1 else None
