"""/v1/completions, which continues a raw prompt without a chat template."""

import codecs
from collections import defaultdict
from functools import partial
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from fitserve.api import limits
from fitserve.api.dialects.common import content_of, finite_logprob, piece_text
from fitserve.api.dialects.unsupported import RAW_PROMPT, refused_in
from fitserve.api.errors import ApiError
from fitserve.api.generation import (
    Choice,
    Formatter,
    Generation,
    GenerationRequest,
    PromptProgress,
    Timings,
    TokenUsage,
    generate,
)
from fitserve.api.http.events import DONE, event
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.params import CompletionParams, TokenCount, TopCount, token_limit
from fitserve.api.prompts import (
    RawInput,
    RawInputs,
    infill_prompt,
    raw_grammar,
    split_inputs,
    text_to_echo,
    tokenize_input,
)
from fitserve.chat import Delta
from fitserve.protocol.tokens import Prompt, Token
from fitserve.supervisor.interface import Model
from fitserve.worker.intake.calls import PreparedPrompts

DEFAULT_MAX_TOKENS = 16  # as at OpenAI


class CompletionRequest(CompletionParams, kw_only=True):
    prompt: RawInputs
    max_tokens: Annotated[
        TokenCount | UnsetType | None,
        Meta(description="By default 16. With null or -1, until the context is full. With echo, it may be 0."),
    ] = UNSET
    logprobs: Annotated[TopCount, Meta(description="How many alternatives to give for each token.")] | None = None
    echo: Annotated[bool | None, Meta(description="Begin with the prompt, in the logprobs too.")] = None
    best_of: Annotated[int | None, Meta(description="Only 1, or the value of n.")] = None
    suffix: Annotated[str | None, Meta(description="What follows the answer, for a code model.")] = None


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]  # a prompt's first token has none
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None


class Completion(Struct, tag_field="object", tag="text_completion", omit_defaults=True):
    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: TokenUsage | None = None
    timings: Timings | None = None
    prompt_progress: PromptProgress | None = None


@model_route(
    "/v1/completions",
    CompletionRequest,
    Completion,
    events=Completion,
    unsupported=refused_in(CompletionRequest, RAW_PROMPT),
    also=["/completions"],
)
async def create_completion(body: CompletionRequest, ctx: RequestContext) -> object:
    """Continue a raw prompt. Control tokens in it are taken as such."""
    if body.logprobs is None and body.n_probs:
        body.logprobs = body.n_probs
    inputs = split_inputs(body.prompt, "prompt")
    _check_request(body, len(inputs))
    names_no_limit = body.max_tokens is UNSET and body.n_predict is None
    limit = body.n_predict if body.max_tokens is UNSET else body.max_tokens
    prompt_only = bool(body.echo) and limit == 0
    request = GenerationRequest(
        params=body,
        prepare_prompts=partial(_prepare_prompts, ctx, body, inputs),
        max_tokens=1 if prompt_only else token_limit(limit, "max_tokens"),
        default_max_tokens=DEFAULT_MAX_TOKENS if names_no_limit else None,
        n=body.n or 1,
        logprobs=body.logprobs,
        scores_prompt=bool(body.echo) and body.logprobs is not None,
        prompt_only=prompt_only,
        reports_progress=bool(body.return_progress),
    )
    return await generate(ctx, request, CompletionFormatter(ctx, body))


def _check_request(body: CompletionRequest, prompt_count: int) -> None:
    if prompt_count * (body.n or 1) > limits.CHOICES:
        raise ApiError(f"`n` times the number of prompts is over {limits.CHOICES}. Split the request.", param="n")
    if body.best_of not in (None, 1, body.n):
        message = "`best_of` is not supported. Ask for `n` choices with `logprobs`, and pick one."
        raise ApiError(message, code="unsupported_parameter", param="best_of")
    if body.echo and body.logprobs is not None and body.suffix:
        message = "A prompt with a `suffix` cannot be scored. Leave out `echo`, `logprobs` or `suffix`."
        raise ApiError(message, code="unsupported_parameter", param="echo")


async def _prepare_prompts(
    ctx: RequestContext, body: CompletionRequest, inputs: list[RawInput], model: Model
) -> PreparedPrompts:
    grammar = await raw_grammar(ctx, model, body)
    prompts = [await _to_prompt(ctx, model, raw, body.suffix) for raw in inputs]
    if not body.echo:
        return PreparedPrompts(prompts, grammar)
    texts = [await text_to_echo(ctx, model, raw, copies=body.n or 1) for raw in inputs]
    return PreparedPrompts(prompts, grammar, texts=texts)


async def _to_prompt(ctx: RequestContext, model: Model, raw: RawInput, suffix: str | None) -> Prompt:
    if not suffix:
        return await tokenize_input(ctx, model, raw, "prompt", trusted=True)
    if not isinstance(raw, str):
        raise ApiError("`suffix` needs a `prompt` of text, not of token ids.", param="suffix")
    return await infill_prompt(ctx, model, [raw], suffix)


class CompletionFormatter(Formatter):
    def __init__(self, ctx: RequestContext, body: CompletionRequest) -> None:
        self._ctx = ctx
        self._body = body
        self._id = f"cmpl-{ctx.id}"
        # Both by the index of a choice:
        self._unsent_echoes: dict[int, str] = {}
        self._offsets: defaultdict[int, TextOffsets] = defaultdict(TextOffsets)

    def on_start(self, generation: Generation) -> bytes:
        if self._body.echo:
            self._unsent_echoes = {choice.index: generation.prompt_text(choice) for choice in generation.choices}
            for choice in generation.choices:
                self._offsets[choice.index] = TextOffsets(generation.prompt_text(choice), choice.prompt_length)
        return b""

    def on_progress(self, choice: Choice, progress: PromptProgress) -> bytes:
        completion = self._completion([CompletionChoice(choice.index, "", None, None)])
        completion.prompt_progress = progress
        return event(completion)

    def on_prompt_scores(self, choice: Choice, tokens: list[Token]) -> bytes:
        return self.on_output(choice, [], tokens)

    def on_output(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        if not self._body.stream:
            choice.deltas += deltas
            if self._body.logprobs is not None:
                choice.tokens += tokens
            return b""

        update = self._to_choice(choice, deltas, tokens)
        if not (update.text or update.logprobs or update.finish_reason):
            return b""
        completion = self._completion([update])
        if choice.finish or self._body.timings_per_token:
            completion.timings = choice.timings()
        return event(completion)

    def on_end(self, generation: Generation) -> bytes:
        if not self._body.streams_usage:
            return DONE
        completion = self._completion([])
        completion.usage = generation.usage()
        return event(completion) + DONE

    def response(self, generation: Generation) -> Completion:
        choices = [self._to_choice(choice, choice.deltas, choice.tokens) for choice in generation.choices]
        completion = self._completion(choices)
        completion.usage = generation.usage()
        completion.timings = generation.choices[0].timings()
        return completion

    def _completion(self, choices: list[CompletionChoice]) -> Completion:
        return Completion(self._id, self._ctx.created, self._ctx.model_id, choices)

    def _to_choice(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> CompletionChoice:
        text = self._unsent_echoes.pop(choice.index, "") + content_of(deltas)
        if self._body.logprobs is None:
            return CompletionChoice(choice.index, text, None, choice.finish)
        logprobs = CompletionLogprobs(
            tokens=[piece_text(token) for token in tokens],
            token_logprobs=[None if token.logprob is None else finite_logprob(token) for token in tokens],
            top_logprobs=[None if token.logprob is None else _top_logprobs(token) for token in tokens],
            text_offset=[self._offsets[choice.index].advance(token) for token in tokens],
        )
        return CompletionChoice(choice.index, text, logprobs, choice.finish)


class TextOffsets:
    """Counts the characters of one choice, though a character may span several tokens."""

    def __init__(self, echo: str = "", echoed_tokens: int = 0) -> None:
        self._echo = echo
        self._echoed_tokens = echoed_tokens  # still to come
        self._length = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token: Token) -> int:
        """Return where this token begins."""
        offset = self._length
        if self._echoed_tokens:
            self._advance_in_echo(token)
        elif not token.control:
            self._length += len(self._decoder.decode(token.piece))
        return offset

    def _advance_in_echo(self, token: Token) -> None:
        """The echo is the client's own text, to which a tokenizer may have added a BOS or a space."""
        text = self._decoder.decode(token.piece)
        if not self._echo.startswith(text, self._length):
            text = "" if token.control else text.removeprefix(" ")
        self._length = min(self._length + len(text), len(self._echo))
        self._echoed_tokens -= 1
        if not self._echoed_tokens:
            self._length = len(self._echo)
            self._decoder.reset()


def _top_logprobs(token: Token) -> dict[str, float]:
    """As at OpenAI, the chosen token is always among them."""
    others = {piece_text(other): finite_logprob(other) for other in token.alternatives}
    return others | {piece_text(token): finite_logprob(token)}
