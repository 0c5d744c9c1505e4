"""llama-server's own way to continue a prompt, and to fill in its middle."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from fitserve.api import limits
from fitserve.api.constraints import grammar_for
from fitserve.api.dialects.llama_server.completion_wire import (
    MOST_TEXTS,
    InfillRequest,
    NativeCompletion,
    NativeCompletionRequest,
    NativeRequest,
    PromptObject,
)
from fitserve.api.dialects.llama_server.completion_writing import NativeWriter
from fitserve.api.endpoint import model_route
from fitserve.api.errors import ApiError
from fitserve.api.events import event
from fitserve.api.exchange import Exchange
from fitserve.api.generation import Choice, Order, check_generates, generate
from fitserve.api.infill import infill_prompt, joined
from fitserve.api.inputs import check_token_ids, to_prompt, to_text
from fitserve.api.sampling import answer_limit, sampling_for
from fitserve.api.wire.timings import PromptProgress
from fitserve.api.wire.unsupported import RAW_PROMPT
from fitserve.chat import Delta
from fitserve.protocol.tokens import Prompt, Text, Token
from fitserve.supervisor.interface import Model

BAN = -100.0


@model_route("/completion", NativeCompletionRequest, NativeCompletion, events=NativeCompletion, unsupported=RAW_PROMPT)
async def create_native_completion(request: NativeCompletionRequest, exchange: Exchange) -> object:
    """Continue a raw prompt, as llama-server does. Several prompts or choices give a list."""
    given = request.prompt
    prompts = given if isinstance(given, list) and given and int not in map(type, given) else [given]
    _check_choices(request, len(prompts))

    async def read(model: Model) -> list[Prompt]:
        return [await _prompt(exchange, model, each) for each in prompts]

    return await _complete(request, exchange, read)


@model_route("/infill", InfillRequest, NativeCompletion, events=NativeCompletion, unsupported=RAW_PROMPT)
async def infill(request: InfillRequest, exchange: Exchange) -> object:
    """Write what belongs between a prefix and a suffix, with a code model."""

    async def read(model: Model) -> list[Prompt]:
        files = [(each.filename, each.text) for each in request.input_extra or ()]
        prefix = request.input_prefix, request.prompt
        return [await infill_prompt(exchange, model, prefix, request.input_suffix, files)]

    return await _complete(request, exchange, read)


async def _complete(
    request: NativeRequest, exchange: Exchange, read: Callable[[Model], Awaitable[list[Prompt]]]
) -> object:
    limit = request.max_tokens if request.n_predict is None else request.n_predict
    async with exchange.lease(request.model) as model:
        check_generates(model)
        grammar, bias = await grammar_for(request, exchange, model), await _biases(request, model)
        sampling = sampling_for(request, model.info, request.n_probs or None, grammar, bias)
        order = Order(
            prompts=await read(model),
            sampling=replace(sampling, logprobs_after_sampling=bool(request.post_sampling_probs)),
            max_tokens=answer_limit(1 if limit == 0 else limit, "n_predict", model.info),
            stops=request.stops,
            n=request.n_cmpl or request.n or 1,
        )
        texts = [await to_text(exchange, model, each.ids.tolist(), times=order.n) for each in order.prompts]
        writer = NativeWriter(request, order, model, texts, only_reads=limit == 0)
        async with generate(exchange, model, order) as generation:
            if not request.stream:
                ends = zip(generation.choices, await generation.transcripts(with_tokens=True), strict=True)
                results = [writer.whole(choice, said) for choice, said in ends]
                return results[0] if len(results) == 1 else results
            stream = await exchange.open_stream(model)

            async def send(choice: Choice, deltas: list[Delta], tokens: list[Token]) -> None:
                await stream.write(b"".join(map(event, writer.pieces(choice, deltas, tokens))))

            async def progress(choice: Choice, reached: PromptProgress) -> None:
                await stream.write(event(writer.progress(choice, reached)))

            await generation.run(send, on_progress=progress if request.return_progress else None)
    return None


def _check_choices(request: NativeRequest, prompts: int) -> None:
    if prompts * (request.n_cmpl or request.n or 1) > limits.CHOICES:
        raise ApiError(f"`n_cmpl` times the number of prompts is over {limits.CHOICES}. Split the request.", param="n")


async def _prompt(exchange: Exchange, model: Model, given: object) -> Prompt:
    given = given.prompt_string if isinstance(given, PromptObject) else given
    if isinstance(given, str):
        return await to_prompt(exchange, model, given, "prompt", trusted=True)
    if not isinstance(given, list) or not set(map(type, given)) <= {int, str}:
        raise ApiError("A prompt that has token ids can have only texts beside them.", param="prompt")
    _check_texts(sum(isinstance(each, str) for each in given), "prompt")
    check_token_ids((each for each in given if isinstance(each, int)), model.info, "prompt")
    if given and isinstance(given[0], str):
        given = [*(await to_prompt(exchange, model, given[0], "prompt", trusted=True)).ids, *given[1:]]
    return await joined(exchange, model, given, trusted=True)


async def _biases(request: NativeRequest, model: Model) -> dict[int, float]:
    given, biases = request.logit_bias or [], dict[int, float]()
    pairs = [(_id_or_text(key), bias) for key, bias in given.items()] if isinstance(given, dict) else given
    _check_texts(sum(isinstance(key, str) for key, _ in pairs), "logit_bias")
    for key, bias in pairs:
        ids = [key] if isinstance(key, int) else (await model.tokenize([Text(key, False)], add_special=False)).ids
        biases |= dict.fromkeys(ids, BAN if bias is False else 0.0 if bias is True else max(BAN, min(-BAN, bias)))
    return biases


def _id_or_text(key: str) -> int | str:
    return int(key) if key.isascii() and key.isdigit() and len(key) < 10 else key


def _check_texts(count: int, param: str) -> None:
    if count > MOST_TEXTS:
        raise ApiError(f"`{param}` has over {MOST_TEXTS} texts. Send token ids.", param=param)
