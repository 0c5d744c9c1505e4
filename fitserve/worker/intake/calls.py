"""What an intake process can be asked, and how it answers. Calls and their results cross as pickles."""

import threading
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, chain
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from fitserve.chat import ChatTemplate, Conversation, ReplyFormat, answer_grammar
from fitserve.fit.budget import TrafficBounds
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import ModelInfo, TemplateFacts
from fitserve.protocol.tokens import SAMPLE_BYTES, Clip, Mark, Media, Part, Picture, Prompt, Text, visible_bytes

T = TypeVar("T")

COUNTED_FROM = 2**20  # characters; a shorter text is simply tokenized, so that a refusal can give its exact length
MEDIA = "<__media__>"  # as llama-server shows a picture or a clip in a prompt
MEDIA_ID = -1
WINDOW = 2**14
SAVED_AT_A_CUT = 8  # tokens, generously
PICTURES_MAY_GROW_BY = 8 * 2**20  # bytes, in being encoded anew
LONGEST_GRAMMAR = 16 * 2**20  # characters
GRAMMAR_STACK_BYTES = 4 * 2**20  # half of the worker's, so that what passes here cannot overflow there


class Tokenizer(Protocol):
    def tokenize(self, parts: Sequence[Text]) -> list[int]: ...
    def with_special(self, ids: list[int]) -> list[int]: ...
    def piece(self, token: int) -> bytes: ...


class Tools:
    """What the calls work with, in the intake process."""

    def __init__(self, info: ModelInfo, tokenizer: Tokenizer, check_grammar: Callable[[str], None]) -> None:
        self.info, self.tokenizer, self.check_grammar = info, tokenizer, check_grammar

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.info)


class TooManyTokensError(Exception):
    def __init__(self, count: int, is_exact: bool = False) -> None:
        """Unless `is_exact`, there are more than `count`."""
        super().__init__(count, is_exact)
        self.count, self.is_exact = count, is_exact


class Call(ABC, Generic[T]):
    subject = "the prompt"  # what to tell the client to change
    uses_grammars = False

    @abstractmethod
    def run(self, tools: Tools) -> T: ...


@dataclass
class Tokenize(Call[Prompt]):
    """Each picture or clip stands in the prompt as one `MEDIA_ID`, which the marks do not count."""

    parts: Sequence[Part]
    add_special: bool
    most_tokens: int
    bounds: TrafficBounds
    marks: Sequence[Mark] = ()  # in visible bytes

    def run(self, tools: Tools) -> Prompt:
        texts: list[list[Text]] = [[]]
        media: list[Media] = []
        for part in self.parts:
            if isinstance(part, Media):
                media.append(part)
                texts.append([])
            else:
                texts[-1].append(part)
        _check_length(tools.tokenizer, (part.text for run in texts for part in run), self.most_tokens)
        runs = [tools.tokenizer.tokenize(run) for run in texts]
        if media:
            if not runs[-1]:
                raise BadInputError("a prompt cannot end with a picture or a clip; add some text after it")
            media = _with_small_pictures(media, self.bounds.pixels)
            media = _with_decoded_clips(media, tools.info.shape.sample_rate, self.bounds.audio_seconds)
        plain = list(runs[0])
        for run in runs[1:]:
            plain += [MEDIA_ID, *run]
        whole = tools.tokenizer.with_special(plain) if self.add_special else plain
        added = int(whole[:1] != plain[:1])  # a BOS
        marks = _in_tokens(self.marks, tools.tokenizer, chain(*runs), added) if self.marks else []
        return Prompt(array("i", whole), media, marks)


class PreparedPrompts(NamedTuple):
    """A request's prompts as token ids, with what its answers are held to and how they are read."""

    prompts: Sequence[Prompt]
    grammar: str | None
    reply: ReplyFormat | None = None  # how to find reasoning and tool calls; without it, all is content
    relaxed: Collection[str] = ()  # the keywords of schemas that the grammar does not enforce
    texts: Sequence[str] = ()  # of each prompt, where the answer repeats it


@dataclass
class Render(Call[PreparedPrompts]):
    subject = "the conversation or its tools"
    conversation: Conversation
    most_tokens: int
    bounds: TrafficBounds

    def run(self, tools: Tools) -> PreparedPrompts:
        # Rendering makes many copies, so first count what every template shows.
        _check_length(tools.tokenizer, _texts_of_user_and_tools(self.conversation), self.most_tokens)
        turn = tools.template.prepare(self.conversation)
        if len(turn.grammar or "") > LONGEST_GRAMMAR:
            raise BadInputError("The tools' schemas refer to each other too much to be enforced. Send smaller ones.")
        prompt = Tokenize(turn.parts, True, self.most_tokens, self.bounds, turn.marks).run(tools)
        return PreparedPrompts([prompt], turn.grammar, turn.reply, turn.relaxed)


@dataclass
class ApplyTemplate(Call[str]):
    subject = "the conversation or its tools"
    conversation: Conversation

    def run(self, tools: Tools) -> str:
        return "".join(
            part.text if isinstance(part, Text) else MEDIA for part in tools.template.prepare(self.conversation).parts
        )


@dataclass
class CutRecording(Call[list[Clip]]):
    subject = "the audio"
    recording: Clip
    bounds: TrafficBounds

    def run(self, tools: Tools) -> list[Clip]:
        from fitserve.worker.intake.audio import cut_at_pauses

        rate = tools.info.shape.sample_rate
        (decoded,) = _with_decoded_clips([self.recording], rate, self.bounds.audio_seconds)
        return [Clip(window, is_decoded=True) for window in cut_at_pauses(decoded.data, rate)]


class ProbeTemplate(Call[TemplateFacts | None]):
    subject = "the model's chat template"

    def run(self, tools: Tools) -> TemplateFacts | None:
        return tools.template.facts()


@dataclass
class WriteGrammar(Call[tuple[str, set[str]]]):
    subject = "the schema or the grammar"
    source: dict[str, Any] | str
    strict: bool

    def run(self, tools: Tools) -> tuple[str, set[str]]:
        return answer_grammar(self.source, strict=self.strict)


@dataclass
class Detokenize(Call[list[bytes]]):
    ids: Sequence[int]

    def run(self, tools: Tools) -> list[bytes]:
        return list(map(tools.tokenizer.piece, self.ids))


@dataclass
class CheckGrammar(Call[None]):
    subject = "the schema"
    uses_grammars = True
    grammar: str

    def run(self, tools: Tools) -> None:
        threading.stack_size(GRAMMAR_STACK_BYTES)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(tools.check_grammar, self.grammar).result()


def _texts_of_user_and_tools(conversation: Conversation) -> Iterator[str]:
    for message in conversation.messages:
        if message.role in ("user", "tool"):
            parts = message.content if isinstance(message.content, list) else [message.content]
            yield from (part.strip() for part in parts if isinstance(part, str))


def _check_length(tokenizer: Tokenizer, texts: Iterable[str], most_tokens: int) -> None:
    """Refuse a huge text, counting a window at a time: a tokenizer takes over a hundred times its text's memory."""
    text, count = "".join(texts), 0
    if len(text) <= COUNTED_FROM:
        return
    for start in range(0, len(text), WINDOW):
        count += len(tokenizer.tokenize([Text(text[start : start + WINDOW], trusted=True)])) - SAVED_AT_A_CUT
        if count > most_tokens:
            raise TooManyTokensError(most_tokens)


def _in_tokens(marks: Sequence[Mark], tokenizer: Tokenizer, ids: Iterable[int], added: int) -> list[Mark]:
    """Turn marks that count visible bytes into marks that count tokens.

    Each comes before any whitespace, which may join what follows it, and before a token that lies across it.
    """
    size_of = cache(lambda token: visible_bytes(tokenizer.piece(token)))
    lengths = array("q", accumulate(map(size_of, ids), initial=0))
    reached = [lengths[bisect_right(lengths, mark.length) - 1] for mark in marks]
    return [Mark(added + bisect_left(lengths, length), mark.place) for length, mark in zip(reached, marks, strict=True)]


def _with_small_pictures(media: list[Media], most_pixels: int) -> list[Media]:
    from fitserve.worker.intake.pictures import shrunk  # most servers never need Pillow

    pictures = [item for item in dict.fromkeys(media) if isinstance(item, Picture)]
    smaller: dict[Media, Media] = {picture: Picture(shrunk(picture.data, most_pixels)) for picture in pictures}
    if sum(len(new.data) - len(old.data) for old, new in smaller.items()) > PICTURES_MAY_GROW_BY:
        raise BadInputError(f"the pictures are too large together; scale each down to {most_pixels:,} pixels")
    return [smaller.get(item, item) for item in media]


def _with_decoded_clips(media: list[Media], rate: int, most_seconds: int) -> list[Media]:
    samples_left = most_seconds * rate
    result = []
    for item in media:
        if isinstance(item, Clip) and not item.is_decoded:
            from fitserve.worker.intake import audio  # the forker has imported it, for a model that hears

            try:
                item = Clip(audio.decoded(item.data, rate, samples_left), is_decoded=True)
            except audio.TooLongError:
                limit = f"this server's limit of {most_seconds / 60:g} minutes for a request"
                raise BadInputError(f"the audio is over {limit}; send it in parts") from None
            samples_left -= len(item.data) // SAMPLE_BYTES
        result.append(item)
    return result
