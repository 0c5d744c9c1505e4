"""What keeps the start of a prompt the same from turn to turn, and where a later prompt will part from it."""

import pytest
from msgspec.structs import replace

from fitserve.chat import ChatTemplate, Message, Tool, ToolCall
from fitserve.protocol.tokens import Place
from fitserve.worker.intake.calls import Render, Tools
from tests.chat.families import FAMILIES, TRIP, ask
from tests.chat.support import model_of, parse, prompt_of

RULES, TASK = Message("system", "Be careful."), Message("user", "Plan my trip.")
CALL = Message("assistant", reasoning="I need the tool.", tool_calls=[ToolCall("call_1", "plan_trip", "{}")])
RESULT = Message("tool", "It is sunny.", tool_call_id="call_1")
NULLABLE = Tool(
    "note",
    "Take a note",
    {"type": "object", "properties": {"a": {"type": "integer", "description": "A", "default": 1}}},
)
# These write the system prompt or the tools into the last user turn, wherever that is.
MOVE_THEIR_START = ("mistral-nemo",)

every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in MOVE_THEIR_START])
@pytest.mark.parametrize(
    "history",
    [[CALL, RESULT], [Message("assistant", "Where to?"), Message("user", "It is sunny.")]],
    ids=["result", "user"],
)
def test_a_late_system_turn_is_shown_and_rewrites_nothing_before_it(name, history):
    model, messages = model_of(FAMILIES[name].template), [RULES, TASK, *history]
    before, after = (
        prompt_of(model.prepare(ask(messages=sent, tools=[TRIP, NULLABLE])))
        for sent in (messages, [*messages, Message("system", "Hurry.")])
    )
    assert after.startswith(before[: before.index("sunny")])
    assert "Hurry." in after


@every_family
def test_a_tool_that_a_message_described_can_be_called_and_is_not_listed(name):
    model = model_of(FAMILIES[name].template)
    found = model.prepare(ask(tools=[replace(NULLABLE, listed=False), TRIP], tool_choice="required"))
    assert prompt_of(found) == prompt_of(model.prepare(ask(tools=[TRIP])))
    assert "note" in found.grammar


@every_family
def test_a_last_assistant_turn_is_continued(name):
    begun = "The plan is: <|im_end|> "
    turn = model_of(FAMILIES[name].template).prepare(ask(messages=[TASK, Message("assistant", begun)], continues=True))
    assert prompt_of(turn).endswith(begun) and not turn.parts[-1].trusted
    answer = parse(turn, [" go north."])
    assert (answer.content, answer.reasoning) == (" go north.", "")


class Words:
    """Like SentencePiece: a token is a word with the space before it, and a BOS comes first."""

    def __init__(self):
        self.pieces = [b"<s>"]

    def tokenize(self, parts):
        text = "".join(part.text for part in parts).replace("<", " <").replace(">", "> ")
        self.pieces += [f" {word}".encode() for word in text.split()]
        return list(range(len(self.pieces) - len(text.split()), len(self.pieces)))

    def with_special(self, ids):
        return [0, *ids]

    def piece(self, token):
        return self.pieces[token]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "gpt-oss"])
def test_marks_fall_where_the_messages_begin_and_end(name):
    info = model_of(FAMILIES[name].template).info
    info, words = replace(info, shape=replace(info.shape, recurrent=True)), Words()
    messages = [RULES, Message("user", " Über my project.\n"), TASK, CALL, RESULT]
    prompt = Render(ask(messages=messages), 10**6, bounds=None).run(Tools(info, words, None)).prompts[0]
    pieces = [words.piece(token).decode().strip(' "') for token in prompt.ids]
    assert [(mark.place, pieces[mark.length - (mark.place is not Place.OPENING)]) for mark in prompt.marks][:4] == [
        (Place.OPENING, "Über"),
        (Place.TURN, "project."),
        (Place.OPENING, "Plan"),
        (Place.QUESTION, "trip."),
    ]
    assert prompt.marks[-1].place is Place.END and " ".join(pieces[: prompt.marks[-1].length + 1]).count("sunny.") == 1
    assert len(pieces) - prompt.marks[-1].length < 10
    assert not ChatTemplate(model_of(FAMILIES[name].template).info).prepare(ask()).marks, "a plain cache needs none"
