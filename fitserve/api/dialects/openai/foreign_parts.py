"""Content parts of other APIs, which clients leave in a chat's history when a session moves between providers."""

from msgspec import Struct

from fitserve.api.dialects.common import picture_from_base64, picture_from_url, text_of_file
from fitserve.api.params import JsonObject
from fitserve.protocol.tokens import Media


class Passage(Struct):
    text: str


Passages = str | list[Passage] | None


class Thought(Struct):
    """Each provider keeps the text under another key."""

    thinking: Passages = None
    think: Passages = None
    reasoning: Passages = None
    reasoning_content: Passages | Passage = None
    text: Passages = None
    content: Passages = None
    summary: Passages = None

    def as_text(self) -> str:
        first = next((value for name in self.__struct_fields__ if (value := getattr(self, name))), "")
        if isinstance(first, list):
            return "".join(passage.text for passage in first)
        return first.text if isinstance(first, Passage) else str(first)


class ThinkingPart(Thought, tag="thinking"):
    """Anthropic's and Mistral's."""


class ThinkPart(Thought, tag="think"):
    """Kimi's."""


class ReasoningPart(Thought, tag="reasoning"):
    """Of OpenAI's Responses, LangChain and the AI SDK."""


class ReasoningContentPart(Thought, tag="reasoning_content"):
    """Bedrock's."""


class RedactedThinkingPart(Thought, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class InputTextPart(Passage, tag="input_text"):
    pass


class OutputTextPart(Passage, tag="output_text"):
    pass


class InputImagePart(Struct, tag="input_image"):
    image_url: str


class ImageSource(Struct):
    data: str | None = None
    url: str | None = None


class SourceImagePart(Struct, tag="image"):
    source: ImageSource


class File(Struct):
    filename: str | None = None
    file_data: str | None = None


class FilePart(Struct, tag="file"):
    """A text file."""

    file: File


class ResultTextPart(Passage, tag="text"):
    pass


class ToolUsePart(Struct, tag="tool_use"):
    id: str
    name: str
    input: JsonObject | None = None


class ToolResultPart(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[ResultTextPart | SourceImagePart] = ""
    is_error: bool | None = None

    def as_content(self) -> list[str | Media]:
        parts = [self.content] if isinstance(self.content, str) else [read_part(part) for part in self.content]
        return ["Error:", *parts] if self.is_error else [*parts]


ThoughtPart = ThinkingPart | ThinkPart | ReasoningPart | ReasoningContentPart | RedactedThinkingPart
ReadablePart = str | InputTextPart | OutputTextPart | InputImagePart | SourceImagePart | FilePart
ForeignPart = ReadablePart | ThoughtPart | ToolUsePart | ToolResultPart


def read_part(part: ReadablePart | ResultTextPart) -> str | Media:
    match part:
        case str():
            return part
        case Passage():
            return part.text
        case InputImagePart(url):
            return picture_from_url(url)
        case SourceImagePart(source):
            return picture_from_base64(source.data) if source.data else picture_from_url(source.url or "")
        case FilePart(file):
            return text_of_file(file.filename, file.file_data)
