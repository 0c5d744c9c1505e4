"""Real templates of each family, and the answers that they write."""

import json
from functools import cache
from typing import NamedTuple

from fitserve.chat import Conversation, Message, Tool, ToolCall
from tests.chat.support import BAR, Model, prompt_of


class Family(NamedTuple):
    template: str
    header: str  # of the assistant's turn
    end: str
    parallel: bool = True
    keeps_reasoning: bool = False
    before_text: str = ""  # where the template has markup around plain text


CHATML = "<|im_start|>assistant\n", "<|im_end|>"
DEEPSEEK = f"<{BAR}Assistant{BAR}>", f"<{BAR}end▁of▁sentence{BAR}>"
LLAMA = "assistant<|end_header_id|>\n\n", "<|eot_id|>"
FAMILIES = {
    "hermes": Family("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", *CHATML),
    "qwen2.5": Family("Qwen-Qwen2.5-7B-Instruct", *CHATML),
    "qwen3": Family("Qwen-Qwen3-0.6B", *CHATML, keeps_reasoning=True),
    "qwen3-coder": Family("Qwen3-Coder", *CHATML),
    "qwen3.5": Family("Qwen3.5-4B", *CHATML, keeps_reasoning=True),
    "llama3.1": Family("meta-llama-Llama-3.1-8B-Instruct", *LLAMA, parallel=False),
    "llama3.2": Family("meta-llama-Llama-3.2-3B-Instruct", *LLAMA, parallel=False),
    "mistral-nemo": Family("mistralai-Mistral-Nemo-Instruct-2407", "[/INST]", "</s>"),
    "mistral-small": Family("Mistral-Small-3.2-24B-Instruct-2506", "[/INST]", "</s>"),
    "ministral": Family("mistralai-Ministral-3-14B-Reasoning-2512", "[/INST]", "</s>"),
    "gemma4": Family("google-gemma-4-31B-it", "<|turn>model\n", "<|tool_response>", keeps_reasoning=True),
    "deepseek-r1": Family("llama-cpp-deepseek-r1", *DEEPSEEK),
    "deepseek-v3.1": Family("deepseek-ai-DeepSeek-V3.1", *DEEPSEEK),
    "deepseek-v3.2": Family("deepseek-ai-DeepSeek-V3.2", *DEEPSEEK, keeps_reasoning=True),
    "deepseek-v4": Family("deepseek-ai-DeepSeek-V4", *DEEPSEEK, keeps_reasoning=True),
    "glm4.6": Family("GLM-4.6", "<|assistant|>", "<|observation|>", keeps_reasoning=True),
    "glm4.7": Family("GLM-4.7-Flash", "<|assistant|>", "<|observation|>", keeps_reasoning=True),
    "gpt-oss": Family(
        "openai-gpt-oss-120b",
        "<|start|>assistant",
        "<|call|>",
        parallel=False,
        keeps_reasoning=True,
        before_text="<|channel|>final<|message|>",
    ),
    "kimi-k3": Family(
        "Kimi-K3",
        'role="assistant"<|sep|>',
        "<|end_of_msg|>",
        keeps_reasoning=True,
        before_text="<|close|>think<|sep|><|open|>response<|sep|>",
    ),
    "minimax-m3": Family("MiniMax-M3", "]~b]ai\n", "[e~[", keeps_reasoning=True),
    "command": Family(
        "Cohere2MoE",
        "<|CHATBOT_TOKEN|>",
        "<|END_OF_TURN_TOKEN|>",
        keeps_reasoning=True,
        before_text="<|END_THINKING|><|START_TEXT|>",
    ),
    "seed": Family("ByteDance-Seed-OSS", "assistant\n", "<seed:eos>", keeps_reasoning=True),
    "generic": Family("microsoft-Phi-3.5-mini-instruct", "<|assistant|>\n", "<|end|>"),
    "generic-gemma2": Family("google-gemma-2-2b-it", "<start_of_turn>model\n", "<end_of_turn>"),
}

QUESTION = Message("user", "Plan my trip.")
THOUGHT = "I need the tools, as 1 < 2."
TRIP = Tool(
    "plan_trip",
    "Plan a trip",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where to go"},
            "days": {"type": "integer", "minimum": 1},
            "flexible": {"type": "boolean"},
            "postcode": {"type": "string"},
            "stops": {
                "type": "array",
                "items": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
            },
            "unit": {"type": "string", "enum": ["km", "miles"]},
        },
        "required": ["city", "days"],
    },
)
CLOCK = Tool("clock", "Tell the time")
ARGUMENTS = {
    "city": 'Zürich "Nord" \\ <b>\n{a}',
    "days": 3,
    "flexible": True,
    "postcode": "8001",
    "stops": [{"name": "a]"}, {"name": "🚆"}],
    "unit": "km",
}


def ask(**options) -> Conversation:
    return Conversation(**{"messages": [QUESTION], "tools": [TRIP, CLOCK], "reasoning_effort": "high", **options})


def written(model: Model, family: Family, calls: list[tuple[str, dict]]) -> str:
    """The text that a model would generate, after our prompt, for its template to show these calls."""
    made = [ToolCall(f"call_{index}", name, json.dumps(arguments)) for index, (name, arguments) in enumerate(calls)]
    results = [Message("tool", "done", tool_call_id=call.id) for call in made]
    history = [QUESTION, Message("assistant", reasoning=THOUGHT, tool_calls=made), *results]
    begun = _generation_prompt(model, family)
    answer = _after_header(model, family, ask(messages=history)).split(family.end)[0]
    if begun and not family.keeps_reasoning:
        return "</think>" + answer.removeprefix("<think></think>")
    assert answer.startswith(begun)
    return answer.removeprefix(begun)


@cache
def _generation_prompt(model: Model, family: Family) -> str:
    return _after_header(model, family, ask())


def _after_header(model: Model, family: Family, conversation: Conversation) -> str:
    prompt = prompt_of(model.prepare(conversation))
    return prompt.split(QUESTION.content)[1].split(family.header, 1)[1]
