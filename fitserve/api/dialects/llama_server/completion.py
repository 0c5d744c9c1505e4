"""/completion and /infill: llama-server's own ways to continue a prompt, and to fill in its middle."""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict

from fitserve.api import limits
from fitserve.api.dialects.common import content_of, finite_logprob, piece_text
from fitserve.api.dialects.unsupported import RAW_PROMPT, refused_in
from fitserve.api.errors import ApiError
from fitserve.api.generation import Choice, Formatter, Generation, GenerationRequest, PromptProgress, Timings, generate
from fitserve.api.http.events import event
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.params import (
    MAX_BIAS,
    BiasPairs,
    CompletionParams,
    TokenCount,
    TokenId,
    check_text_count,
    check_token_ids,
    token_limit,
)
from fitserve.api.prompts import infill_prompt, join_pieces, raw_grammar, text_to_echo, tokenize_input
from fitserve.chat import Delta
from fitserve.protocol.messages import ModelInfo
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Alternative, Prompt, Token
from fitserve.supervisor.interface import Model
from fitserve.worker.intake.calls import PreparedPrompts

ANY_SLOT = -1
# The fields of `Sampling` that `generation_settings` leaves out.
HIDDEN_SETTINGS = ("logprobs", "logprobs_after_sampling", "grammar", "cache_scope", "reasoning_budget")


# The request


class NativeParams(CompletionParams, kw_only=True):
    n_cmpl: Annotated[int, Meta(ge=1, le=limits.CHOICES, description="Another name for n.")] | None = None
    max_tokens: Annotated[TokenCount, Meta(description="Another name for n_predict.")] | None = None
    # Here the keys of an object may be texts too. `_generate` turns it into pairs.
    logit_bias: dict[str, float | bool] | BiasPairs | None = None  # type: ignore[assignment]
    post_sampling_probs: bool | None = None
    return_tokens: bool | None = None
    response_fields: Annotated[list[str], Meta(max_length=64)] | None = None

    @property
    def choices_per_prompt(self) -> int:
        return self.n_cmpl or self.n or 1


class PromptObject(Struct, forbid_unknown_fields=True):
    prompt_string: str


class NativeCompletionRequest(NativeParams, kw_only=True):
    prompt: Annotated[
        str | PromptObject | list[str | TokenId | PromptObject | list[str | TokenId]],
        Meta(description="A text, or ids and texts in one list; or a list of such prompts."),
    ]


class OtherFile(Struct):
    text: str
    filename: str = "tmp"


class InfillRequest(NativeParams, kw_only=True):
    input_prefix: str
    input_suffix: str
    prompt: Annotated[str, Meta(description="What follows the prefix.")] = ""
    input_extra: Annotated[list[OtherFile], Meta(max_length=limits.INFILL_FILES)] | None = None


# The response


class Probability(Struct, kw_only=True):
    id: int
    token: str
    bytes: list[int]
    logprob: float | UnsetType = UNSET
    prob: float | UnsetType = UNSET
    top_logprobs: "list[Probability] | UnsetType" = UNSET
    top_probs: "list[Probability] | UnsetType" = UNSET


class NativeCompletion(Struct, kw_only=True):
    """Until `stop` is true, a stream has only the fields without a default."""

    index: int
    content: str
    tokens: list[int]
    stop: bool
    id_slot: int
    tokens_predicted: int
    tokens_evaluated: int
    completion_probabilities: list[Probability] | UnsetType = UNSET
    prompt_progress: PromptProgress | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET
    model: str | UnsetType = UNSET
    prompt: str | UnsetType = UNSET
    generation_settings: dict[str, Any] | UnsetType = UNSET
    has_new_line: bool | UnsetType = UNSET
    truncated: bool | UnsetType = UNSET
    stop_type: Literal["eos", "limit", "word"] | UnsetType = UNSET
    stopping_word: str | UnsetType = UNSET
    tokens_cached: int | UnsetType = UNSET


# The routes


@model_route(
    "/completion",
    NativeCompletionRequest,
    NativeCompletion,
    events=NativeCompletion,
    unsupported=refused_in(NativeCompletionRequest, RAW_PROMPT),
)
async def create_native_completion(body: NativeCompletionRequest, ctx: RequestContext) -> object:
    """Continue a raw prompt, as llama-server does. Several prompts or choices give a list."""
    inputs: Sequence[object] = [body.prompt]
    if isinstance(body.prompt, list) and body.prompt and int not in map(type, body.prompt):
        inputs = body.prompt  # without a bare token id, it is a list of prompts
    if len(inputs) * body.choices_per_prompt > limits.CHOICES:
        raise ApiError(f"`n_cmpl` times the number of prompts is over {limits.CHOICES}. Split the request.", param="n")

    async def tokenize(model: Model) -> list[Prompt]:
        return [await _to_prompt(ctx, model, raw) for raw in inputs]

    return await _generate(ctx, body, tokenize)


@model_route(
    "/infill",
    InfillRequest,
    NativeCompletion,
    events=NativeCompletion,
    unsupported=refused_in(InfillRequest, RAW_PROMPT),
)
async def infill(body: InfillRequest, ctx: RequestContext) -> object:
    """Write what belongs between a prefix and a suffix, with a code model."""

    async def tokenize(model: Model) -> list[Prompt]:
        files = [(file.filename, file.text) for file in body.input_extra or ()]
        return [await infill_prompt(ctx, model, [body.input_prefix, body.prompt], body.input_suffix, files)]

    return await _generate(ctx, body, tokenize)


async def _generate(
    ctx: RequestContext, body: NativeParams, tokenize: Callable[[Model], Awaitable[list[Prompt]]]
) -> object:
    if isinstance(body.logit_bias, dict):
        body.logit_bias = [(_id_or_text(key), bias) for key, bias in body.logit_bias.items()]
    n_predict = body.max_tokens if body.n_predict is None else body.n_predict
    prefill_only = n_predict == 0  # a prefill always yields one token, which the formatter then leaves out

    async def prepare_prompts(model: Model) -> PreparedPrompts:
        grammar = await raw_grammar(ctx, model, body)
        prompts = await tokenize(model)
        copies = body.choices_per_prompt
        texts = [await text_to_echo(ctx, model, prompt.ids.tolist(), copies=copies) for prompt in prompts]
        return PreparedPrompts(prompts, grammar, texts=texts)

    request = GenerationRequest(
        params=body,
        prepare_prompts=prepare_prompts,
        max_tokens=1 if prefill_only else token_limit(n_predict, "n_predict"),
        n=body.choices_per_prompt,
        logprobs=body.n_probs or None,
        logprobs_after_sampling=bool(body.post_sampling_probs),
        reports_progress=bool(body.return_progress),
    )
    return await generate(ctx, request, NativeFormatter(ctx, body, prefill_only=prefill_only))


async def _to_prompt(ctx: RequestContext, model: Model, raw: object) -> Prompt:
    if isinstance(raw, PromptObject):
        raw = raw.prompt_string
    if isinstance(raw, str):
        return await tokenize_input(ctx, model, raw, "prompt", trusted=True)
    if not isinstance(raw, list) or not set(map(type, raw)) <= {int, str}:
        raise ApiError("A prompt that has token ids can have only texts beside them.", param="prompt")
    check_text_count(raw, "prompt")
    check_token_ids((piece for piece in raw if isinstance(piece, int)), model.info, "prompt")
    if raw and isinstance(raw[0], str):  # only a text at the start gets the BOS token
        start = await tokenize_input(ctx, model, raw[0], "prompt", trusted=True)
        raw = [*start.ids, *raw[1:]]
    return await join_pieces(ctx, model, raw, trusted=True)


def _id_or_text(key: str) -> int | str:
    return int(key) if key.isascii() and key.isdigit() and len(key) < 10 else key


# From the answer to results


class NativeFormatter(Formatter):
    _generation: Generation  # from `on_start` on

    def __init__(self, ctx: RequestContext, body: NativeParams, *, prefill_only: bool) -> None:
        self._ctx = ctx
        self._body = body
        self._prefill_only = prefill_only
        self._choices_with_new_line: set[int] = set()

    def on_start(self, generation: Generation) -> bytes:
        self._generation = generation
        return b""

    def on_progress(self, choice: Choice, progress: PromptProgress) -> bytes:
        result = self._partial_result(choice, "", [])
        result.prompt_progress = progress
        return event(result)

    def on_output(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> bytes:
        if self._prefill_only:
            deltas, tokens = [], []
        if not self._body.stream:
            choice.deltas += deltas
            choice.tokens += tokens
            return b""

        events = [event(result) for result in self._partial_results(choice, content_of(deltas), tokens)]
        if choice.finish:
            last = self._partial_result(choice, "", [])
            last.completion_probabilities = UNSET
            events.append(event(self._final_result(choice, last)))
        return b"".join(events)

    def response(self, generation: Generation) -> object:
        results = []
        for choice in generation.choices:
            result = self._partial_result(choice, content_of(choice.deltas), choice.tokens)
            if not self._body.return_tokens:
                result.tokens = []
            results.append(self._final_result(choice, result))
        return results[0] if len(results) == 1 else results

    def _partial_results(self, choice: Choice, content: str, tokens: list[Token]) -> Iterator[NativeCompletion]:
        """One result for each token, where their texts allow it, because clients count events as tokens."""
        texts = [token.piece.decode(errors="ignore") for token in tokens]
        if len(tokens) > 1 and "".join(texts) == content:
            count = choice.token_count - len(tokens)
            for text, token in zip(texts, tokens, strict=True):
                count += 1
                result = self._partial_result(choice, text, [token])
                result.tokens_predicted = count
                yield result
        elif content or tokens:
            result = self._partial_result(choice, content, tokens)
            if self._body.timings_per_token:
                result.timings = choice.timings()
            yield result

    def _partial_result(self, choice: Choice, content: str, tokens: list[Token]) -> NativeCompletion:
        if "\n" in content:
            self._choices_with_new_line.add(choice.index)
        return NativeCompletion(
            index=choice.index,
            content=content,
            tokens=[token.id for token in tokens],
            stop=False,
            id_slot=ANY_SLOT,
            tokens_predicted=0 if self._prefill_only else choice.token_count,
            tokens_evaluated=choice.prompt_length,
            completion_probabilities=[self._probability(token) for token in tokens] if self._body.n_probs else UNSET,
        )

    def _final_result(self, choice: Choice, result: NativeCompletion) -> object:
        """Add to a result the fields that only a choice's last one has."""
        result.stop = True
        result.timings = choice.timings()
        result.model = self._ctx.model_id
        result.prompt = self._generation.prompt_text(choice)
        result.generation_settings = self._settings(choice)
        result.has_new_line = choice.index in self._choices_with_new_line
        result.truncated = self._generation.filled_context(choice)
        result.stop_type = _stop_type(choice)
        result.stopping_word = choice.stop_string or ""
        result.tokens_cached = choice.answer.cached_tokens
        return _select_fields(result, self._body.response_fields) if self._body.response_fields else result

    @cached_property
    def _shared_settings(self) -> dict[str, Any]:
        """Made once for all choices, since `logit_bias` can be large."""
        generation = self._generation
        max_tokens = 0 if self._prefill_only else generation.max_tokens
        return generation_settings(generation.sampling, generation.info, max_tokens) | {
            "stop": generation.stops,
            "stream": bool(self._body.stream),
            "grammar": self._body.grammar or "",
        }

    def _settings(self, choice: Choice) -> dict[str, Any]:
        return self._shared_settings | {"seed": self._generation.seed_of(choice.index)}

    def _probability(self, token: Token | Alternative) -> Probability:
        probability = Probability(id=token.id, token=piece_text(token), bytes=list(token.piece))
        others = [self._probability(other) for other in token.alternatives] if isinstance(token, Token) else UNSET
        if self._body.post_sampling_probs:
            probability.prob = min(1.0, math.exp(finite_logprob(token)))
            probability.top_probs = others
        else:
            probability.logprob = finite_logprob(token)
            probability.top_logprobs = others
        return probability


def generation_settings(sampling: Sampling, info: ModelInfo, max_tokens: int | None) -> dict[str, Any]:
    """The sampling parameters, as llama-server shows them."""
    biases = dict(sampling.logit_bias)
    if sampling.ignore_eos:
        biases |= dict.fromkeys(info.end_ids, -MAX_BIAS)
    scales = [adapter.scale for adapter in info.adapters] if sampling.lora is None else sampling.lora
    settings = {name: value for name, value in asdict(sampling).items() if name not in HIDDEN_SETTINGS}
    return settings | {
        "n_predict": -1 if max_tokens is None else max_tokens,
        "n_probs": sampling.logprobs or 0,
        "logit_bias": [{"token": token, "bias": None if bias <= -MAX_BIAS else bias} for token, bias in biases.items()],
        "lora": [{"id": index, "scale": scale} for index, scale in enumerate(scales)],
    }


def _stop_type(choice: Choice) -> Literal["eos", "limit", "word"]:
    if choice.stop_string:
        return "word"
    return "limit" if choice.finish == "length" else "eos"


def _select_fields(result: NativeCompletion, paths: Sequence[str]) -> dict[str, object]:
    """Keep only the fields that `response_fields` names, as in `generation_settings/n_predict`."""
    fields = msgspec.to_builtins(result)
    selected = {}
    for path in paths:
        value = fields
        for name in path.split("/"):
            value = value.get(name, UNSET) if isinstance(value, dict) else UNSET
        if value is not UNSET:
            selected[path] = value
    return selected
