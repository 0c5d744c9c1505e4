"""/v1/audio/transcriptions. A recording is cut into windows, and the model is asked for the words of each."""

from functools import partial
from itertools import accumulate
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from fitserve.api.dialects.common import clip_from_file
from fitserve.api.dialects.unsupported import ELSEWHERE, refused_in
from fitserve.api.errors import ApiError
from fitserve.api.generation import Choice, Formatter, Generation, GenerationRequest, generate
from fitserve.api.http.body import Unsupported
from fitserve.api.http.events import DONE, event
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.params import GenerationParams, TokenCount, token_limit
from fitserve.api.prompts import cut_recording, render_chat
from fitserve.chat import Content, Conversation, Delta, Message
from fitserve.protocol.messages import ModelInfo
from fitserve.protocol.tokens import SAMPLE_BYTES, Clip, Token

INSTRUCTION = "Transcribe audio to text"  # llama-server's, so that both give the same words
LFM_INSTRUCTION = "Perform ASR."  # the system prompt that Liquid's audio models are trained on
TRANSCRIPT_OPENER = "<asr_text>"  # Qwen3-ASR names the language before it
TOKENS_PER_WINDOW = 1024  # far more than anyone says in one, so it ends only a model that loops
TOKENS_PER_SECOND = 15  # of the fastest speech, which is what Whisper allows


class TranscriptionRequest(GenerationParams, kw_only=True):
    file: Annotated[bytes, Meta(description="The audio file.")]
    language: str | None = None
    languages: list[str] | None = None
    prompt: Annotated[str | None, Meta(description="Names, terms or earlier words, shown to the model.")] = None
    keywords: list[str] | None = None
    response_format: Annotated[str, Meta(description="json, text or verbose_json.")] = "json"
    max_completion_tokens: Annotated[TokenCount, Meta(description="For each window.")] | None = None
    max_tokens: Annotated[TokenCount, Meta(description="Another name for max_completion_tokens.")] | None = None


_NO_TIMES = "The model gives no times. `verbose_json` has those of each window of up to 30 s."
UNSUPPORTED = refused_in(TranscriptionRequest, ELSEWHERE) | {
    "response_format": Unsupported(f"Use json, text or verbose_json. {_NO_TIMES}", ("json", "text", "verbose_json")),
    "timestamp_granularities": Unsupported(_NO_TIMES, ("segment", ["segment"])),
    "chunking_strategy": Unsupported("Recordings are always cut at pauses.", ("auto",)),
    "include": Unsupported("For logprobs, send the clip to /v1/chat/completions."),
    "to_language": Unsupported("To translate, send the clip to /v1/chat/completions."),
    **dict.fromkeys(("known_speaker_names", "known_speaker_references"), Unsupported("Speakers are not told apart.")),
}


class TranscriptionUsage(Struct, tag="tokens"):
    input_tokens: int
    output_tokens: int
    total_tokens: int


class Transcription(Struct):
    text: str
    usage: TranscriptionUsage


class Segment(Struct):
    id: int
    start: float
    end: float
    text: str


class VerboseTranscription(Struct, tag_field="task", tag="transcribe"):
    language: str
    duration: float
    text: str
    segments: list[Segment]


class TextDelta(Struct, tag="transcript.text.delta"):
    delta: str


class TextDone(Transcription, tag="transcript.text.done"):
    pass


@model_route(
    "/v1/audio/transcriptions",
    TranscriptionRequest,
    Transcription,
    events=TextDelta,
    uploads=["file"],
    unsupported=UNSUPPORTED,
    also=["/audio/transcriptions"],
)
async def create_transcription(body: TranscriptionRequest, ctx: RequestContext) -> object:
    """Transcribe an audio file, with a model that has an audio projector."""
    recording = clip_from_file(body.file)
    max_tokens = token_limit(body.max_completion_tokens or body.max_tokens, "max_tokens")
    transcript = TranscriptFormatter()
    if body.stream:
        ctx.open_stream_if_kept_waiting(transcript)
    async with ctx.lease(body.model, "transcription") as model:
        windows = await cut_recording(ctx, model, recording)

    temperature = body.sampling_numbers().get("temperature", 0)
    # A window is seldom sent twice, and keeping them all would push conversations out of the cache.
    params = replace(body, model=model.id, temperature=temperature, cache_prompt=bool(body.cache_prompt))
    transcript.seconds = [len(window.data) / SAMPLE_BYTES / model.info.shape.sample_rate for window in windows]
    # One after another, so that a recording of any length takes one slot and the context of one window.
    for window in windows:
        conversation = partial(_to_conversation, body, model.info, window)
        request = GenerationRequest(
            params=params,
            prepare_prompts=partial(render_chat, ctx, build=conversation),
            max_tokens=max_tokens,
            default_max_tokens=TOKENS_PER_WINDOW,
        )
        with ctx.memory.released_afterwards():
            await generate(ctx, request, transcript)

    if body.stream:
        return None
    if body.response_format == "text":
        return f"{transcript.text}\n"
    if body.response_format == "json":
        return Transcription(transcript.text, transcript.usage)
    times = [round(time, 2) for time in accumulate(transcript.seconds, initial=0.0)]
    segments = [Segment(index, times[index], times[index + 1], text) for index, text in enumerate(transcript.texts)]
    return VerboseTranscription(body.language or "unknown", times[-1], transcript.text, segments)


def _to_conversation(body: TranscriptionRequest, info: ModelInfo, window: Clip) -> Conversation:
    languages = " or ".join([body.language] if body.language else body.languages or ())
    context = ", ".join(filter(None, [body.prompt, *(body.keywords or ())]))
    hints = f" (language: {languages})" if languages else ""
    if context:
        hints += f" (for context and spelling only: {context})"
    if info.architecture.startswith("lfm"):
        messages = [Message("system", LFM_INSTRUCTION + hints), Message("user", [window])]
    else:
        messages = [Message("user", [INSTRUCTION + hints, window])]
    return Conversation(messages, is_a_chat=False, template_kwargs={"enable_thinking": False} | body.template_kwargs)


class TranscriptFormatter(Formatter):
    """Joins the answers for all windows into one text."""

    def __init__(self) -> None:
        self.seconds: list[float] = []  # of every window
        self.texts: list[str] = []  # of each window so far
        self.text = ""
        self.usage = TranscriptionUsage(0, 0, 0)
        self._answer = ""
        self._has_opener = False

    def on_start(self, generation: Generation) -> bytes:
        self.texts.append("")
        self._answer = ""
        self._has_opener = TRANSCRIPT_OPENER in (generation.info.chat_template or "")
        return b""

    def on_output(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        self._answer += "".join(delta.text for delta in deltas if isinstance(delta, Content))
        if self._has_opener and TRANSCRIPT_OPENER not in self._answer and not choice.finish:
            return b""
        words = self._answer.split(TRANSCRIPT_OPENER, 1)[-1] if self._has_opener else self._answer
        self.texts[-1] = words.strip()
        sent = len(self.text)
        self.text = " ".join(filter(None, self.texts))
        return event(TextDelta(self.text[sent:])) if len(self.text) > sent else b""

    def on_end(self, generation: Generation) -> bytes:
        (choice,) = generation.choices
        needed = round(TOKENS_PER_SECOND * self.seconds[len(self.texts) - 1])
        if generation.filled_context(choice) and choice.token_count < needed:
            context = choice.prompt_length + needed
            message = f"The model's context was full before the speech ended. Serve it with {context:,} tokens or more."
            raise ApiError(message, code="context_length_exceeded")
        usage = generation.usage()
        self.usage.input_tokens += usage.prompt_tokens
        self.usage.output_tokens += usage.completion_tokens
        self.usage.total_tokens += usage.total_tokens
        if len(self.texts) < len(self.seconds):
            return b""
        return event(TextDone(self.text, self.usage)) + DONE

    def response(self, generation: Generation) -> None:
        """The route makes one response of all windows."""
