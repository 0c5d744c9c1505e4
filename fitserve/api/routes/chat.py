"""Chat completions."""

from fitserve.api.conversation.from_chat import from_chat
from fitserve.api.conversation.turn import prepare_turn
from fitserve.api.endpoint import model_route
from fitserve.api.errors import ApiError
from fitserve.api.events import DONE, EventStream, event
from fitserve.api.exchange import Exchange
from fitserve.api.generation import Choice, Generation, Order, Transcript, generate
from fitserve.api.sampling import sampling_for, token_limit
from fitserve.api.wire import chat as wire
from fitserve.api.wire import unsupported
from fitserve.api.wire.chat import ChatCompletion, ChatCompletionChunk, ChatRequest, ChunkChoice, MessageDelta
from fitserve.api.wire.common import TokenUsage, token_logprob
from fitserve.chat import CallArguments, CallStart, Content, Delta, Reasoning
from fitserve.request_parts import Token


@model_route(
    "/v1/chat/completions", ChatRequest, ChatCompletion, events=ChatCompletionChunk, unsupported=unsupported.CHAT
)
async def create_chat_completion(request: ChatRequest, exchange: Exchange) -> ChatCompletion | None:
    """Answer a conversation, through the model's chat template."""
    if request.top_logprobs and not request.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    limit_name = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
    max_tokens = token_limit(getattr(request, limit_name), limit_name)
    logprobs = (request.top_logprobs or 0) if request.logprobs else None
    async with exchange.lease(request.model) as model:
        turn = await prepare_turn(exchange, model, lambda: from_chat(request))
        order = Order(
            prompts=[turn.prompt],
            sampling=sampling_for(request, model.info, logprobs, turn.grammar),
            max_tokens=max_tokens,
            stops=request.stops,
            n=request.n or 1,
            new_parser=turn.reply.parser,
        )
        heading = f"chatcmpl-{exchange.id}", exchange.created, model.id
        async with generate(exchange, model, order) as generation:
            if request.stream:
                await _stream(request, generation, await exchange.open_stream(model), heading)
                return None
            ends = zip(generation.choices, await generation.transcripts(), strict=True)
            choices = [_whole_choice(choice, said, logprobs is not None) for choice, said in ends]
            return ChatCompletion(*heading, choices, generation.usage())


def _whole_choice(choice: Choice, said: Transcript, with_logprobs: bool) -> wire.ChatChoice:
    content = "".join(delta.text for delta in said.deltas if isinstance(delta, Content))
    reasoning = "".join(delta.text for delta in said.deltas if isinstance(delta, Reasoning))
    starts = [delta for delta in said.deltas if isinstance(delta, CallStart)]
    arguments: dict[int, list[str]] = {start.index: [] for start in starts}
    for delta in said.deltas:
        if isinstance(delta, CallArguments):
            arguments[delta.index].append(delta.text)
    calls = [
        wire.ChatToolCall(id=start.id, function=wire.FunctionCall(start.name, "".join(arguments[start.index])))
        for start in starts
    ]
    message = wire.AnswerMessage(None if calls and not content else content, reasoning or None, calls or None)
    logprobs = _logprobs(said.tokens) if with_logprobs else None
    return wire.ChatChoice(choice.index, message, logprobs, _finish_reason(choice))


async def _stream(
    request: ChatRequest, generation: Generation, stream: EventStream, heading: tuple[str, int, str]
) -> None:
    def chunk(choices: list[ChunkChoice], usage: TokenUsage | None = None) -> bytes:
        return event(ChatCompletionChunk(*heading, choices, usage))

    async def send(choice: Choice, deltas: list[Delta], tokens: list[Token]) -> None:
        pieces = [ChunkChoice(choice.index, _message_delta(delta)) for delta in deltas]
        if request.logprobs and tokens:
            pieces = pieces or [ChunkChoice(choice.index, MessageDelta())]
            pieces[0].logprobs = _logprobs(tokens)
        if choice.finish:
            pieces.append(ChunkChoice(choice.index, MessageDelta(), finish_reason=_finish_reason(choice)))
        if pieces:
            await stream.write(b"".join([chunk([piece]) for piece in pieces]))

    opening = MessageDelta(role="assistant", content="")
    await stream.write(b"".join(chunk([ChunkChoice(choice.index, opening)]) for choice in generation.choices))
    await generation.run(send)
    await stream.write(chunk([], generation.usage()) + DONE if request.streams_usage else DONE)


def _message_delta(delta: Delta) -> MessageDelta:
    match delta:
        case Content():
            return MessageDelta(content=delta.text)
        case Reasoning():
            return MessageDelta(reasoning_content=delta.text)
        case CallStart():
            start = wire.ToolCallDelta(delta.index, wire.FunctionDelta("", delta.name), delta.id, "function")
            return MessageDelta(tool_calls=[start])
        case CallArguments():
            return MessageDelta(tool_calls=[wire.ToolCallDelta(delta.index, wire.FunctionDelta(delta.text))])


def _logprobs(tokens: list[Token]) -> wire.ChatLogprobs:
    return wire.ChatLogprobs(list(map(token_logprob, tokens)))


def _finish_reason(choice: Choice) -> wire.FinishReason | None:
    """A call that the token limit cut off stays "length", so that no client runs it."""
    return "tool_calls" if choice.called_tools and choice.finish == "stop" else choice.finish
