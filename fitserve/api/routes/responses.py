"""The Responses API, without stored state."""

from fitserve.api.conversation.from_responses import from_responses
from fitserve.api.conversation.turn import prepare_turn
from fitserve.api.endpoint import model_route
from fitserve.api.exchange import Exchange
from fitserve.api.generation import Choice, Order, generate
from fitserve.api.routes.response_writer import ResponseWriter
from fitserve.api.sampling import sampling_for, token_limit
from fitserve.api.wire import unsupported
from fitserve.api.wire.chat import TextFormat
from fitserve.api.wire.common import token_logprob
from fitserve.api.wire.responses import LOGPROBS, Response, ResponseEvent, ResponseRequest, TextOptions
from fitserve.chat import Delta
from fitserve.request_parts import Token


@model_route("/v1/responses", ResponseRequest, Response, events=ResponseEvent, unsupported=unsupported.RESPONSES)
async def create_response(request: ResponseRequest, exchange: Exchange) -> Response | None:
    """Answer a list of input items. Nothing is stored, so each request holds the whole conversation."""
    max_tokens = token_limit(request.max_output_tokens, "max_output_tokens")
    logprobs = request.top_logprobs or (0 if LOGPROBS in (request.include or ()) else None)
    async with exchange.lease(request.model) as model:
        turn = await prepare_turn(exchange, model, lambda: from_responses(request))
        order = Order(
            prompts=[turn.prompt],
            sampling=sampling_for(request, model.info, logprobs, turn.grammar),
            max_tokens=max_tokens,
            stops=request.stops,
            new_parser=turn.reply.parser,
        )
        writer = ResponseWriter(_empty_response(request, exchange, model.id, order), streaming=bool(request.stream))
        async with generate(exchange, model, order) as generation:
            stream = await exchange.open_stream(model, writer.describe_failure) if request.stream else None

            async def flush() -> None:
                if stream and (events := writer.take_events()):
                    await stream.write(events)

            async def write(choice: Choice, deltas: list[Delta], tokens: list[Token]) -> None:
                writer.add(deltas, [] if logprobs is None else list(map(token_logprob, tokens)))
                if choice.finish:
                    writer.finish(generation.usage(), cut_off=choice.finish == "length")
                await flush()

            await flush()
            await generation.run(write, keeps_all=True)
    return None if stream else writer.response


def _empty_response(request: ResponseRequest, exchange: Exchange, model_id: str, order: Order) -> Response:
    return Response(
        id=f"resp_{exchange.id}",
        created_at=exchange.created,
        model=model_id,
        instructions=request.instructions,
        max_output_tokens=order.max_tokens,
        temperature=order.sampling.temperature,
        top_p=order.sampling.top_p,
        tools=request.tools or [],
        tool_choice=request.tool_choice or "auto",
        parallel_tool_calls=request.parallel_tool_calls is not False,
        text=request.text or TextOptions(TextFormat()),
        metadata=request.metadata or {},
    )
