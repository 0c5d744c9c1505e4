"""The tool-call formats, and how to tell which one a template writes."""

import re

from fitserve.chat.formats.base import Format
from fitserve.chat.formats.deepseek import CALL_BEGIN, DSML, SEPARATOR, DeepSeek, DeepSeekMarkup
from fitserve.chat.formats.gemma import Gemma
from fitserve.chat.formats.glm import Glm
from fitserve.chat.formats.harmony import Harmony
from fitserve.chat.formats.hermes import Generic, Hermes
from fitserve.chat.formats.llama3 import Llama3
from fitserve.chat.formats.mistral import Mistral, MistralList
from fitserve.chat.formats.qwen_xml import QwenXml

# How each family writes a call to `probe` with the argument `key`, whitespace aside.
FORMATS: dict[str, Format] = {
    '<tool_call>{"name":"probe","arguments":{"key"': Hermes(),
    "<tool_call><function=probe><parameter=key>": QwenXml(),
    "<tool_call>probe<arg_key>key</arg_key>": Glm(),
    '<|end_header_id|>{"name":"probe","parameters":{"key"': Llama3(),
    '[TOOL_CALLS]probe[ARGS]{"key"': Mistral(),
    '[TOOL_CALLS]probe[CALL_ID]probecall[ARGS]{"key"': Mistral(with_id=True),
    '[TOOL_CALLS][{"name":"probe","arguments":{"key"': MistralList(),
    "<|tool_call>call:probe{key:": Gemma(),
    f'{CALL_BEGIN}probe{SEPARATOR}{{"key"': DeepSeek(fenced=False),
    f'{CALL_BEGIN}function{SEPARATOR}probe```json{{"key"': DeepSeek(fenced=True),
    f'<{DSML}function_calls><{DSML}invokename="probe">': DeepSeekMarkup("function_calls"),
    f'<{DSML}tool_calls><{DSML}invokename="probe">': DeepSeekMarkup("tool_calls"),
    "to=functions.probe<|channel|>commentary": Harmony(),
}
GENERIC = Generic()  # for every other template


def detect_format(rendered_probe: str) -> Format | None:
    """The format in which a template has written the call to `probe`, if it is a known one."""
    squeezed = re.sub(r"\s", "", rendered_probe)
    return next((found for signature, found in FORMATS.items() if signature in squeezed), None)
