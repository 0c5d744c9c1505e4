"""Tools for templates that have none, or none that we can read: Hermes calls, written into ordinary messages."""

from fitserve.chat.formats.base import Entry
from fitserve.chat.formats.hermes import Hermes
from fitserve.chat.formats.json_calls import to_json
from fitserve.chat.traced import concat, own


class Generic(Hermes):
    def adapt(self, entry: Entry) -> Entry:
        if entry["role"] == "tool":
            result = concat([own("<tool_response>\n"), entry["content"], own("\n</tool_response>")])
            return {"role": own("user"), "content": result}
        if "tool_calls" not in entry:
            return entry
        pieces = [entry["content"]] if entry["content"] else []
        for call in entry["tool_calls"]:
            pieces.append(concat([own(f"{self.opener}\n"), to_json(call["function"]), own(f"\n{self.closer}")]))
        rest = {key: value for key, value in entry.items() if key != "tool_calls"}
        return {**rest, "content": own("\n").join(pieces)}
