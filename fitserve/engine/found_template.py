"""Find the chat template of a file that has none."""

from collections.abc import Container

from msgspec.structs import replace

from fitserve.protocol.messages import ModelInfo


def with_found_template(info: ModelInfo, special_tokens: Container[str], ollamas: str | None) -> ModelInfo:
    """It stays without one unless Ollama's manifest or the vocabulary shows which it is."""
    from fitserve.chat.render import named_templates, ollama_template

    if ollamas and ollama_template.is_a_format(ollamas):
        template = ollama_template.as_jinja(ollamas, special_tokens)
        return replace(info, chat_template=template, template_source="the one in Ollama's manifest" if template else "")
    if name := named_templates.name_shown_by(special_tokens):
        template = named_templates.FORMATS[name].template
        return replace(info, chat_template=template, template_source=f"{name}, which its vocabulary shows")
    return info
