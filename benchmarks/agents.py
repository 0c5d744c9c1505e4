"""Replay a made-up session of a coding agent, and count the prompt tokens that each server computes."""

import json
import random
import tempfile
import urllib.request
from array import array
from collections.abc import Iterator

from benchmarks.servers import Running, Setup, heading, row, running
from benchmarks.workloads import words
from fitserve.engine.prefix_cache.prefixes import common_length
from tests import rig

TEMPLATES = {
    "llama3-8b": "meta-llama-Llama-3.1-8B-Instruct",
    "gemma4-12b": "google-gemma-4-31B-it",
    "qwen35-9b-1m": "Qwen3.5-4B",
}
TURNS = 20
QUESTIONS_AT = (6, 12, 17)
TITLE_AT = 0
SUBAGENT_AT = 9
SUBAGENT_TURNS = 4


class Agent:
    """One conversation of made-up words, with a system prompt of `rules` words and so many tools."""

    def __init__(self, rng: random.Random, rules: int, tools: int) -> None:
        self._rng = rng
        self._tools = [self._tool(f"tool_{index}") for index in range(tools)]
        self._messages = [self._said("system", rules), self._said("user", 60)]

    @property
    def request(self) -> dict:
        return {"messages": self._messages[:]} | ({"tools": self._tools} if self._tools else {})

    def call_a_tool(self) -> None:
        call_id, arguments = f"call_{len(self._messages)}", json.dumps({"path": words(self._rng, 2)})
        call = {"id": call_id, "type": "function", "function": {"name": "tool_0", "arguments": arguments}}
        thought = {"role": "assistant", "content": "", "reasoning_content": words(self._rng, 40), "tool_calls": [call]}
        self._messages += [thought, self._said("tool", self._rng.randrange(100, 1200)) | {"tool_call_id": call_id}]

    def answer_and_be_asked(self) -> None:
        self._messages += [self._said("assistant", 80), self._said("user", 40)]

    def _said(self, role: str, count: int) -> dict:
        return {"role": role, "content": words(self._rng, count)}

    def _tool(self, name: str) -> dict:
        parameters = {"type": "object", "properties": {"path": {"type": "string", "description": words(self._rng, 9)}}}
        function = {"name": name, "description": words(self._rng, 150), "parameters": parameters}
        return {"type": "function", "function": function}


def session() -> Iterator[dict]:
    """Yield the session's requests. It ends with a new task under the same system prompt, and a turn of the first."""
    rng = random.Random(0)
    main, subagent, title = Agent(rng, 4000, 15), Agent(rng, 1500, 6), Agent(rng, 300, 0)
    for turn in range(TURNS):
        yield main.request
        if turn == TITLE_AT:
            yield title.request
        if turn == SUBAGENT_AT:
            for _ in range(SUBAGENT_TURNS):
                yield subagent.request
                subagent.call_a_tool()
        if turn + 1 in QUESTIONS_AT:
            main.answer_and_be_asked()
        else:
            main.call_a_tool()
    yield main.request | {"messages": [main.request["messages"][0], {"role": "user", "content": words(rng, 60)}]}
    yield main.request


def post(server: Running, path: str, body: dict) -> dict:
    data, headers = json.dumps({"model": "any"} | body).encode(), {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(server.url + path, data, headers), timeout=900) as response:
        return json.load(response)


def computed(server: Running, request: dict) -> int:
    usage = post(server, "/v1/chat/completions", request | {"max_tokens": 1})["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def new_tokens(prompts: list[list[int]]) -> int:
    """Count the tokens past the longest start that a prompt shares with any before it."""
    arrays = [array("i", prompt) for prompt in prompts]
    return sum(
        len(prompt) - max((common_length(prompt, earlier) for earlier in arrays[:index]), default=0)
        for index, prompt in enumerate(arrays)
    )


def agents() -> None:
    *requests, after_the_restart = session()
    heading("Model", "Prompt tokens", "New", "fitserve computes", "llama-server computes", "Reused after a restart")
    for model, template in TEMPLATES.items():
        setup = Setup(model, gpu_mib=24564, context=32768)
        flags = f"--chat-template-file {rig.engine_source()}/models/templates/{template}.jinja"
        with running(f"llama-server {flags}", setup) as server:
            theirs = sum(computed(server, request) for request in requests)
        with tempfile.TemporaryDirectory() as state:
            fitserve = f"fitserve {flags} --disk-cache=8GiB --state-dir={state}"
            with running(fitserve, setup) as server:
                *prompts, last = (post(server, "/tokenize", request)["tokens"] for request in session())
                ours = sum(computed(server, request) for request in requests)
                new = new_tokens(prompts)
            with running(fitserve, setup) as server:
                reused = 1 - computed(server, after_the_restart) / len(last)
        counts = (f"{count:,} ({count / new:.2f}x)" for count in (ours, theirs))
        row(model, f"{sum(map(len, prompts)):,}", f"{new:,}", *counts, f"{reused:.1%}")
