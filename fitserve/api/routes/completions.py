"""Text completions, with no chat template."""

import codecs
from typing import Any

from msgspec import UNSET

from fitserve.api import limits
from fitserve.api.constraints import grammar_for
from fitserve.api.endpoint import model_route
from fitserve.api.errors import ApiError
from fitserve.api.events import DONE, event
from fitserve.api.exchange import Exchange
from fitserve.api.generation import Choice, Order, check_generates, generate
from fitserve.api.infill import infill_prompt
from fitserve.api.inputs import Input, split_inputs, to_prompt, to_text
from fitserve.api.sampling import answer_limit, sampling_for
from fitserve.api.wire import unsupported
from fitserve.api.wire.common import TokenUsage, finite_logprob, piece_text
from fitserve.api.wire.completions import Completion, CompletionChoice, CompletionLogprobs, CompletionRequest
from fitserve.api.wire.timings import PromptProgress
from fitserve.chat import Content, Delta
from fitserve.protocol.tokens import Prompt, Token
from fitserve.supervisor.interface import Model

USUAL_LIMIT = 16  # tokens, as at OpenAI


@model_route(
    "/v1/completions",
    CompletionRequest,
    Completion,
    events=Completion,
    unsupported=unsupported.RAW_PROMPT,
    also=["/completions"],
)
async def create_completion(request: CompletionRequest, exchange: Exchange) -> Completion | None:
    """Continue a raw prompt. Control tokens in it are taken as such."""
    if request.logprobs is None and request.n_probs:
        request.logprobs = request.n_probs
    inputs = split_inputs(request.prompt, "prompt")
    _check(request, len(inputs))
    async with exchange.lease(request.model) as model:
        order = await _order(request, inputs, exchange, model)
        echoes = [await to_text(exchange, model, given, times=order.n) if request.echo else "" for given in inputs]
        writers = [_Writer(echo, request.logprobs is not None) for echo in echoes for _ in range(order.n)]
        completion_id, model_id = f"cmpl-{exchange.id}", model.id

        def completion(choices: list[CompletionChoice], usage: TokenUsage | None = None, **more: Any) -> Completion:
            return Completion(completion_id, exchange.created, model_id, choices, usage, **more)

        async with generate(exchange, model, order) as generation:
            if not request.stream:
                ends = zip(writers, generation.choices, await generation.transcripts(), strict=True)
                choices = [writer.write(choice, said.deltas, said.tokens) for writer, choice, said in ends]
                return completion(choices, generation.usage(), timings=generation.choices[0].timings())
            stream = await exchange.open_stream(model)

            async def send(choice: Choice, deltas: list[Delta], tokens: list[Token]) -> None:
                piece = writers[choice.index].write(choice, deltas, tokens)
                if piece.text or piece.logprobs or piece.finish_reason:
                    timings = choice.timings() if choice.finish or request.timings_per_token else None
                    await stream.write(event(completion([piece], timings=timings)))

            async def progress(choice: Choice, reached: PromptProgress) -> None:
                nothing = CompletionChoice(choice.index, "", None, None)
                await stream.write(event(completion([nothing], prompt_progress=reached)))

            await generation.run(send, on_progress=progress if request.return_progress else None)
            await stream.write(event(completion([], generation.usage())) + DONE if request.streams_usage else DONE)
    return None


def _check(request: CompletionRequest, prompts: int) -> None:
    if prompts * (request.n or 1) > limits.CHOICES:
        raise ApiError(f"`n` times the number of prompts is over {limits.CHOICES}. Split the request.", param="n")
    if request.best_of not in (None, 1, request.n):
        message = "`best_of` is not supported. Ask for `n` choices with `logprobs`, and pick one."
        raise ApiError(message, code="unsupported_parameter", param="best_of")
    if request.echo and request.logprobs is not None:
        message = "The prompt's own logprobs are not computed. Leave out `echo` or `logprobs`."
        raise ApiError(message, code="unsupported_parameter", param="echo")


async def _order(request: CompletionRequest, inputs: list[Input], exchange: Exchange, model: Model) -> Order:
    check_generates(model)
    grammar = await grammar_for(request, exchange, model)
    limit = request.n_predict if request.max_tokens is UNSET and request.n_predict is not None else request.max_tokens
    if limit is UNSET:
        limit = None if "max_tokens" in model.info.sampling else USUAL_LIMIT
    return Order(
        sampling=sampling_for(request, model.info, request.logprobs, grammar, request.logit_bias or {}),
        max_tokens=answer_limit(limit, "max_tokens", model.info),
        prompts=[await _prompt(exchange, model, given, request.suffix) for given in inputs],
        stops=request.stops,
        n=request.n or 1,
    )


async def _prompt(exchange: Exchange, model: Model, given: Input, suffix: str | None) -> Prompt:
    if not suffix:
        return await to_prompt(exchange, model, given, "prompt", trusted=True)
    if not isinstance(given, str):
        raise ApiError("`suffix` needs a `prompt` of text, not of token ids.", param="suffix")
    return await infill_prompt(exchange, model, [given], suffix)


class _Writer:
    """Writes one choice, whole or piece by piece."""

    def __init__(self, echo: str, with_logprobs: bool) -> None:
        self._echo = echo
        self._with_logprobs = with_logprobs
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, choice: Choice, deltas: list[Delta], tokens: list[Token]) -> CompletionChoice:
        text = self._echo + "".join([delta.text for delta in deltas if isinstance(delta, Content)])
        self._echo = ""
        logprobs = self._logprobs(tokens) if self._with_logprobs else None
        return CompletionChoice(choice.index, text, logprobs, choice.finish)

    def _logprobs(self, tokens: list[Token]) -> CompletionLogprobs:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += 0 if token.control else len(self._characters.decode(token.piece))
        top = list(map(_top_logprobs, tokens))
        return CompletionLogprobs(list(map(piece_text, tokens)), list(map(finite_logprob, tokens)), top, offsets)


def _top_logprobs(token: Token) -> dict[str, float]:
    """As at OpenAI, the chosen token is always among them."""
    others = {piece_text(other): finite_logprob(other) for other in token.alternatives}
    return others | {piece_text(token): finite_logprob(token)}
