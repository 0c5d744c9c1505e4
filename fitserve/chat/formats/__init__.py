"""The tool-call formats. Most are derived from the template, and three that cannot be are written by hand."""

import re

from fitserve.chat.formats.base import Format
from fitserve.chat.formats.derive import KEY_A, SAMPLE, TOOL_A, Render, Samples, derive_format
from fitserve.chat.formats.gemma import Gemma
from fitserve.chat.formats.generic import Generic
from fitserve.chat.formats.harmony import Harmony
from fitserve.chat.formats.llama3 import Llama3
from fitserve.chat.formats.reasoning import ReasoningTags

# The keys of both tables are patterns for a call to `f` with the argument `a`, without whitespace.
HAND_WRITTEN: dict[str, Format] = {
    r'^\{"name":"f","parameters":\{"a"': Llama3(),  # its models also write a marker that the template does not show
    r"<\|tool_call>call:f\{a:": Gemma(),  # it has a notation of its own for values
    r"to=functions\.f<\|channel\|>commentary": Harmony(),  # its models order the header otherwise than the template
}
WELL_KNOWN_NAMES = {
    r'<tool_call>\{"name":"f","arguments":\{"a"': "hermes",
    r"<tool_call><function=f><parameter=a>": "qwen_xml",
    r"<tool_call>f<arg_key>a</arg_key>": "glm",
    r"\[TOOL_CALLS\]f\[": "mistral",
    r"\[TOOL_CALLS\]\[": "mistral_list",
    r"<.tool▁call▁begin.>": "deep_seek",
    r'<.DSML.invokename="f">': "deep_seek_markup",
}
GENERIC = Generic()  # for every other template


def find_format(render: Render, reasoning: ReasoningTags) -> Format | None:
    """The format in which a template writes calls, if it does and they can be read."""
    samples = Samples(render, reasoning)
    call = re.sub(r"\s", "", samples.answer([(TOOL_A, SAMPLE)])).replace(TOOL_A, "f").replace(KEY_A, "a")
    for pattern, hand_written in HAND_WRITTEN.items():
        if re.search(pattern, call):
            return hand_written
    derived = derive_format(samples)
    if derived:
        names = (name for pattern, name in WELL_KNOWN_NAMES.items() if re.search(pattern, call))
        derived.name = next(names, derived.name)
    return derived
