"""Tools for templates that have none, or none that we can read: Hermes calls, written into ordinary messages."""

from collections.abc import Iterable

from fitserve.chat.formats.base import Demand, Entry
from fitserve.chat.formats.hermes import Hermes
from fitserve.chat.formats.json_calls import to_json
from fitserve.chat.grammar import Grammar
from fitserve.chat.traced import concat, own

MOST_CALLS = 8


class Generic(Hermes):
    def each_opened(self, grammar: Grammar, demand: Demand, call: str) -> str:
        """No whitespace after a call: given a new line, an untrained model repeats the call without end."""
        call = grammar.either(call)
        return f"{call} ({grammar.literal(self.opener)} {call}){{0,{MOST_CALLS - 1}}}" if demand.many else call

    def results(self, entries: Iterable[Entry]) -> Entry:
        """Small models echo a result in tags, and call again after one that names its tool or asks nothing."""
        lines = [f"The result is: {entry['content']}" for entry in entries]
        return {"role": own("user"), "content": "\n".join([*lines, "What does that tell you?"])}

    def adapt(self, entry: Entry) -> Entry:
        if "tool_calls" not in entry:
            return entry
        pieces = [entry["content"], "\n"] if entry["content"] else []
        for call in entry["tool_calls"]:
            pieces.append(concat([own(f"{self.opener}\n"), to_json(call["function"]), own(f"\n{self.closer}")]))
        rest = {key: value for key, value in entry.items() if key != "tool_calls"}
        return {**rest, "content": concat(pieces)}
