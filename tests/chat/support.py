"""Templates from the engine's source package, a byte vocabulary for llguidance, and ways to run a parser."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from fitserve.chat import CallArguments, CallStart, ChatTemplate, Content, Reasoning, Turn
from fitserve.chat.render.named_templates import FORMATS
from fitserve.fit.memory import ModelShape
from fitserve.protocol.messages import ModelInfo
from fitserve.protocol.tokens import Text
from tests.rig import engine_source

BAR = "\N{FULLWIDTH VERTICAL LINE}"
DSML = f"{BAR}DSML{BAR}"
# What real vocabularies tend to make a token of.
TOKEN = re.compile(
    rf"<\|[\w\":]+\|?>|\]<\]minimax\[>\[|<\w+\|>|<{BAR}[\w▁]+{BAR}>|{DSML}|\[/?[A-Z_]{{4,}}\]|</?(?:s|think|tool_call|arg_key|arg_value)>"
)
END = 256
# These need input of their own kind: speech, and translation between named languages.
NOT_FOR_CHAT = ("-tts", "translategemma")


def template_folder():
    return engine_source() / "models/templates"


def chat_templates() -> list[str]:
    names = sorted(path.stem for path in template_folder().glob("*.jinja"))
    return [name for name in names if not any(word in name for word in NOT_FOR_CHAT)]


def source_of(name: str) -> str:
    return (template_folder() / f"{name}.jinja").read_text(encoding="utf-8")


def info_for(source: str | None, tokens: Iterable[str] = (), **more) -> ModelInfo:
    ids = {token: END + 1 + index for index, token in enumerate(sorted(set(tokens)))}
    shape = ModelShape(blocks=1, trained_context=4096)
    return ModelInfo(
        architecture="test",
        shape=shape,
        vocab_size=1024,
        chat_template=source or FORMATS["chatml"].template,
        control_tokens=ids,
        **more,
    )


class Model:
    """A real template over a vocabulary of single bytes, with its markers as control tokens or as ordinary text."""

    def __init__(self, source: str | None, tokens: Iterable[str] = ()) -> None:
        self.info = info_for(source, tokens, bos="<s>", eos="</s>")
        self.template = ChatTemplate(self.info)
        self.prepare = self.template.prepare
        self.eos_token_id, self.bos_token_id = END, None
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"\xff<end of text>"]
        self.tokens += [b"\xff" + token.encode() for token in self.info.control_tokens]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self), slices=[])
        self._matchers: dict[str, LLMatcher] = {}

    def __call__(self, text: bytes) -> list[int]:
        return list(text)

    def matcher(self, grammar: str) -> LLMatcher:
        if grammar not in self._matchers:
            matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
            assert not matcher.is_error(), matcher.get_error()
            self._matchers[grammar] = matcher
        return self._matchers[grammar].deep_copy()

    def accepts(self, grammar: str, text: str) -> bool:
        ids, control = [], self.info.control_tokens
        for piece in re.split(f"({TOKEN.pattern})", text):
            ids += [control[piece]] if piece in control else piece.encode()
        matcher = self.matcher(grammar)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@cache
def model_of(name: str, control: bool = True) -> Model:
    source = source_of(name)
    return Model(source, [*TOKEN.findall(source), "<s>", "</s>"] if control else ())


def prompt_of(turn: Turn) -> str:
    return "".join(part.text for part in turn.parts if isinstance(part, Text))


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)

    def decoded_calls(self) -> list[tuple[str, object]]:
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse(turn: Turn, chunks: Iterable[str], control_tokens: Iterable[str] = ()) -> Answer:
    parser, answer, ids = turn.reply.parser(), Answer(), set()
    for token in control_tokens:
        parser.note_control_token(token)
    for delta in [delta for chunk in chunks for delta in parser.feed(chunk)] + parser.finish():
        match delta:
            case Content(text):
                answer.content += text
            case Reasoning(text):
                answer.reasoning += text
            case CallStart(index, call_id, name):
                assert index == len(answer.calls)
                assert call_id not in ids
                ids.add(call_id)
                answer.calls.append((name, ""))
            case CallArguments(index, text):
                answer.calls[index] = (answer.calls[index][0], answer.calls[index][1] + text)
    return answer


def parse_every_way(turn: Turn, text: str, control_tokens: Iterable[str] = ()) -> Answer:
    whole = parse(turn, [text], control_tokens)
    assert parse(turn, text, control_tokens) == whole
    for cut in range(1, len(text)):
        assert parse(turn, [text[:cut], text[cut:]], control_tokens) == whole, f"cut at {cut}"
    return whole
