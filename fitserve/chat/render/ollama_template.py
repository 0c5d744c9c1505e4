"""Translate the template of an Ollama manifest, which is in Go's template language, to Jinja."""

import re
from collections.abc import Container

from fitserve.chat.render.named_templates import FORMATS, literal, name_shown_by

ACTION = re.compile(r"(?:\s*\{\{-\s|\{\{)\s*(.*?)\s*(?:\s-\}\}\s*|\}\})", re.DOTALL)  # a dash trims whitespace
LONGEST = 2**14  # characters; one of a single turn has a few hundred
BEFORE_RESPONSE = {
    ".System": "{{ system }}",
    ".Prompt": "{{ message.content }}",
    "if .System": "{% if system %}",
    "if .Prompt": "{% if message.content %}",
    "else": "{% else %}",
    "end": "{% endif %}",
}
FIRST_SYSTEM = "{% set system = messages[0].content if loop.index0 == 1 and messages[0].role == 'system' else '' %}"


def is_a_format(source: str) -> bool:
    """Whether the template adds anything. Ollama gives a model that has no format the bare prompt."""
    return source.replace(" ", "").strip() not in ("", "{{.Prompt}}")


def as_jinja(source: str, special_tokens: Container[str]) -> str | None:
    """The template translated, or the named one that its markers show. None if it is neither."""
    if len(source) <= LONGEST and (translated := _translate_one_turn(source)):
        return translated
    name = name_shown_by(source, special_tokens)
    return FORMATS[name].template if name else None


def _translate_one_turn(source: str) -> str | None:
    """Translate the kind that shows a system prompt, a prompt and a response, and that Ollama repeats every turn."""
    pieces = ACTION.split(source)
    texts = pieces[::2]
    actions = [" ".join(action.split()) for action in pieces[1::2]]
    if ".Response" not in actions:
        actions.append(".Response")
        texts.append("")
    *before, last = actions
    is_balanced = sum(action.startswith("if ") for action in before) == before.count("end")
    is_understood = all(action in BEFORE_RESPONSE for action in before)
    if not (is_balanced and is_understood and ".Prompt" in before and last == ".Response"):
        return None
    question = literal(texts[0])
    for action, text in zip(before, texts[1:], strict=False):
        question += BEFORE_RESPONSE[action] + literal(text)
    answer = "{{ message.content }}" + literal(texts[-1])
    return (
        f"{{% for message in messages %}}{FIRST_SYSTEM}"
        f"{{% if message.role == 'user' %}}{question}{{% elif message.role == 'assistant' %}}{answer}{{% endif %}}"
        "{% endfor %}"
    )
