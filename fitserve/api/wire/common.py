"""What the generating routes have in common."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fitserve.api import limits
from fitserve.api.wire.formats import Effort, JsonObject, ResponseFormat, ToolType, schema_of
from fitserve.protocol.tokens import Alternative, Token

LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it

TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
TokenCount = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
AnotherBudget = Annotated[TokenCount | None, Meta(description="Another name for reasoning_budget_tokens.")]
TopCount = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Divisor = Annotated[float, Meta(ge=0.01, le=10)]
Amount = Annotated[float, Meta(ge=0, le=100)]
Breaker = Annotated[str, Meta(max_length=40)]  # the engine reads no more
SamplerNames = Annotated[list[Annotated[str, Meta(max_length=32)]], Meta(max_length=32)]
Stop = Annotated[str, Meta(max_length=limits.STOP_LENGTH)]
# A text, some texts, one list of token ids, or several.
Inputs = str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]


class ModelRequest(Struct, kw_only=True):
    model: Annotated[str | None, Meta(description="An id, an alias, or `any` for the default model.")] = None


class AdapterScale(Struct):
    id: Annotated[int, Meta(ge=0)]
    scale: Annotated[float, Meta(ge=-100, le=100)]


class ReasoningOptions(Struct):
    """As OpenAI's Responses and OpenRouter take them."""

    effort: Effort | None = None
    max_tokens: Annotated[TokenCount | None, Meta(description="A budget for reasoning.")] = None
    enabled: bool | None = None
    exclude: Annotated[bool | None, Meta(description="Leave the reasoning out of the answer.")] = None


class ThinkingOptions(Struct):
    """As Anthropic and DeepSeek take them."""

    type: Annotated[ToolType, Meta(description="Anything but `disabled` lets the model think.")]
    budget_tokens: TokenCount | None = None


class ReasoningRequest(ModelRequest, kw_only=True):
    """Each server has its own words for reasoning, and clients use them with any route."""

    chat_template_kwargs: Annotated[JsonObject | None, Meta(description="Variables for the chat template.")] = None
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | None = None
    thinking: ThinkingOptions | bool | None = None
    enable_thinking: bool | None = None
    include_reasoning: Annotated[bool | None, Meta(description="With false, it is left out of the answer.")] = None
    reasoning_budget_tokens: Annotated[TokenCount | None, Meta(description="Reasoning is ended after so many.")] = None
    reasoning_budget: AnotherBudget = None
    thinking_budget_tokens: AnotherBudget = None
    thinking_token_budget: AnotherBudget = None
    thinking_budget: AnotherBudget = None
    reasoning_budget_message: Annotated[Stop | None, Meta(description="Ends reasoning that is cut short.")] = None

    @property
    def budget(self) -> int | None:
        """The least that any field allows."""
        named = [self.reasoning_budget_tokens, self.reasoning_budget, self.thinking_budget_tokens]
        named += [self.thinking_token_budget, self.thinking_budget]
        if self.reasoning:
            named.append(self.reasoning.max_tokens)
        if isinstance(self.thinking, ThinkingOptions):
            named.append(self.thinking.budget_tokens)
        return min((count for count in named if count is not None and count >= 0), default=None)

    @property
    def effort(self) -> str | None:
        return (self.reasoning and self.reasoning.effort) or self.reasoning_effort

    @property
    def hides_reasoning(self) -> bool:
        return self.include_reasoning is False or bool(self.reasoning and self.reasoning.exclude)

    @property
    def template_variables(self) -> JsonObject:
        thinking = self.thinking.type != "disabled" if isinstance(self.thinking, ThinkingOptions) else self.thinking
        switches = self.enable_thinking, thinking, self.reasoning.enabled if self.reasoning else None
        said = [switch for switch in switches if switch is not None]
        return ({"enable_thinking": said[0]} if said else {}) | (self.chat_template_kwargs or {})


class GenerationRequest(ReasoningRequest, kw_only=True):
    stream: bool | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1, description="Random when absent or -1.")] | None = None
    temperature: Annotated[float, Meta(ge=0, le=10)] | None = None
    top_k: Annotated[TokenCount, Meta(description="0 or -1 keeps every token.")] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: Divisor | None = None
    repetition_penalty: Annotated[Divisor, Meta(description="Another name for repeat_penalty.")] | None = None
    repeat_last_n: Annotated[TokenCount, Meta(description="The window of repeat_penalty; -1 is all.")] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    typical_p: Share | None = None
    top_n_sigma: Annotated[float, Meta(ge=-1, le=100)] | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Share | None = None
    dynatemp_range: Annotated[float, Meta(ge=0, le=10)] | None = None
    dynatemp_exponent: Amount | None = None
    dry_multiplier: Amount | None = None
    dry_base: Amount | None = None
    dry_allowed_length: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    dry_penalty_last_n: TokenCount | None = None
    dry_sequence_breakers: Annotated[list[Breaker], Meta(max_length=limits.STOPS)] | None = None
    mirostat: Literal[0, 1, 2] | None = None
    mirostat_tau: Amount | None = None
    mirostat_eta: Annotated[float, Meta(ge=0, le=10)] | None = None
    cache_prompt: Annotated[bool | None, Meta(description="With false, nothing is reused and nothing is kept.")] = None
    cache_salt: Annotated[str, Meta(max_length=1024, description="Only equal salts share prefixes.")] | None = None
    lora: Annotated[list[AdapterScale], Meta(description="Adapters that are left out are off.")] | None = None
    samplers: Annotated[SamplerNames | str | None, Meta(description="Those left out are off. The order is fixed.")] = (
        None
    )
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.STOPS)] | None = None

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesRequest(GenerationRequest, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    # Those of llama-server:
    json_schema: JsonObject | None = None
    grammar: Annotated[str | None, Meta(description="GBNF.")] = None
    n_predict: Annotated[TokenCount, Meta(description="Another name for max_tokens.")] | None = None
    n_probs: Annotated[TopCount, Meta(description="How many alternatives to give for each token.")] | None = None
    return_progress: Annotated[bool | None, Meta(description="Stream how much of the prompt has been read.")] = None
    timings_per_token: bool | None = None

    @property
    def schema(self) -> JsonObject | None:
        return self.json_schema if (named := schema_of(self.response_format)) is None else named

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def token_logprob(token: Token) -> TokenLogprob:
    top = [TopLogprob(piece_text(other), finite_logprob(other), list(other.piece)) for other in token.alternatives]
    return TokenLogprob(piece_text(token), finite_logprob(token), list(token.piece), top)


def finite_logprob(token: Token | Alternative) -> float:
    return LEAST_LOGPROB if token.logprob is None else max(LEAST_LOGPROB, token.logprob)


def piece_text(token: Token | Alternative) -> str:
    """Part of a character is escaped, so that different tokens keep different names."""
    return token.piece.decode(errors="backslashreplace")
