"""Answer a conversation, in any dialect."""

from msgspec.structs import replace

from fitserve.api.conversation.dialect import Inquiry, Writer
from fitserve.api.conversation.turn import prepare_turn
from fitserve.api.exchange import Exchange
from fitserve.api.generation import Choice, Order, generate
from fitserve.api.sampling import answer_limit, reasoning_limit, sampling_for
from fitserve.api.wire.timings import PromptProgress
from fitserve.chat import Delta, Reasoning
from fitserve.protocol.tokens import Token


async def answer(exchange: Exchange, inquiry: Inquiry, writer: Writer) -> object | None:
    """The JSON to send, or None once it has been streamed."""
    fields = inquiry.fields
    for kind in inquiry.left_out:
        exchange.service.say_once(f"left the tool {kind} out of the prompt: only its provider can run it")
    if fields.stream:
        exchange.open_stream_if_kept_waiting(writer)
    async with exchange.lease(fields.model) as model:
        turn = await prepare_turn(exchange, model, inquiry.conversation)
        sampling = sampling_for(fields, model.info, inquiry.logprobs, turn.grammar, fields.logit_bias or {})
        if (tokens := reasoning_limit(fields, model.info)) is not None:
            budget = turn.reply.budget(tokens, fields.reasoning_budget_message or "")
            sampling = replace(sampling, reasoning_budget=budget)
        order = Order(
            prompts=[turn.prompt],
            sampling=sampling,
            max_tokens=answer_limit(inquiry.max_tokens, "max_tokens", model.info),
            stops=fields.stops,
            n=inquiry.n,
            new_parser=turn.reply.parser,
        )
        async with generate(exchange, model, order) as generation:
            stream = await exchange.open_stream(model, writer) if fields.stream else None

            async def send(events: bytes) -> None:
                if stream and events:
                    await stream.write(events)

            async def write(choice: Choice, deltas: list[Delta], tokens: list[Token]) -> None:
                if fields.hides_reasoning:
                    deltas = [delta for delta in deltas if not isinstance(delta, Reasoning)]
                await send(writer.add(choice, deltas, tokens))

            async def progress(choice: Choice, reached: PromptProgress) -> None:
                await send(writer.progress(choice, reached))

            await send(writer.begin(generation))
            on_progress = progress if stream and inquiry.wants_progress else None
            await generation.run(write, keeps_all=writer.keeps_streams or not stream, on_progress=on_progress)
            await send(writer.end(generation))
            return None if stream else writer.whole(generation)
