"""The fields that the generating routes share, and how they become the engine's `Sampling`."""

import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from msgspec import Meta, Struct, defstruct
from msgspec.structs import replace

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.protocol.messages import ModelInfo
from fitserve.protocol.sampling import INT32_MAX, SAMPLING_FIELDS, Sampling, SamplingField
from fitserve.protocol.tokens import Text
from fitserve.supervisor.interface import Model

RANDOM_SEED = -1  # as in llama-server
MAX_BIAS = 100.0  # its negative bans a token

JsonObject = dict[str, Any]
TokenId = Annotated[int, Meta(ge=0, le=INT32_MAX)]
TokenCount = Annotated[int, Meta(ge=-1, le=INT32_MAX)]
TopCount = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=limits.STOP_LENGTH)]
Effort = Annotated[str, Meta(max_length=32, description="Passed to the chat template.")]
TypeName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]  # of a tool or a block; it may reach the log
BudgetAlias = Annotated[TokenCount | None, Meta(description="Another name for reasoning_budget_tokens.")]
SequenceBreaker = Annotated[str, Meta(max_length=40)]  # the engine reads no more
SamplerNames = Annotated[list[Annotated[str, Meta(max_length=32)]], Meta(max_length=32)]
BiasById = dict[TokenId, Annotated[float, Meta(ge=-MAX_BIAS, le=MAX_BIAS)]]
BiasPairs = Annotated[
    list[tuple[TokenId | str, float | bool]], Meta(description="A pair has an id or a text, and false bans it.")
]


class ModelRequest(Struct, kw_only=True):
    model: Annotated[str | None, Meta(description="An id, an alias, or `any` for the default model.")] = None


def _optional_number(field: SamplingField, description: str = "") -> Any:
    description = description or f"{field.help[0].upper()}{field.help[1:]}."
    return Annotated[field.type, Meta(ge=field.minimum, le=field.maximum, description=description)] | None


if TYPE_CHECKING:
    SamplingNumbers = ModelRequest
    RepeatPenaltyAlias = float | None
else:
    # `temperature`, `top_k` and the other numbers that `protocol/sampling.py` declares, each with its range.
    SamplingNumbers = defstruct(
        "SamplingNumbers",
        [(field.name, _optional_number(field), None) for field in SAMPLING_FIELDS.values()],
        bases=(ModelRequest,),
        kw_only=True,
    )
    RepeatPenaltyAlias = _optional_number(SAMPLING_FIELDS["repeat_penalty"], "Another name for repeat_penalty.")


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

    type: Annotated[TypeName, Meta(description="Anything but `disabled` lets the model think.")]
    budget_tokens: TokenCount | None = None


class GenerationParams(SamplingNumbers, kw_only=True):
    """The base of every generating route's body."""

    stream: bool | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.STOPS)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1, description="Random when absent or -1.")] | None = None
    repetition_penalty: RepeatPenaltyAlias = None
    dry_sequence_breakers: Annotated[list[SequenceBreaker], Meta(max_length=limits.STOPS)] | None = None
    samplers: Annotated[SamplerNames | str | None, Meta(description="Those left out are off. The order is fixed.")] = (
        None
    )
    logit_bias: BiasById | BiasPairs | None = None
    ignore_eos: bool | None = None
    cache_prompt: Annotated[bool | None, Meta(description="With false, nothing is reused and nothing is kept.")] = None
    cache_salt: Annotated[str, Meta(max_length=1024, description="Only equal salts share prefixes.")] | None = None
    lora: Annotated[list[AdapterScale], Meta(description="Adapters that are left out are off.")] | None = None

    # Each server has its own fields for reasoning, and clients send them to any route.
    chat_template_kwargs: Annotated[JsonObject | None, Meta(description="Variables for the chat template.")] = None
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | None = None
    thinking: ThinkingOptions | bool | None = None
    enable_thinking: bool | None = None
    include_reasoning: Annotated[bool | None, Meta(description="With false, it is left out of the answer.")] = None
    reasoning_budget_tokens: Annotated[TokenCount | None, Meta(description="Reasoning is ended after so many.")] = None
    reasoning_budget: BudgetAlias = None
    thinking_budget_tokens: BudgetAlias = None
    thinking_token_budget: BudgetAlias = None
    thinking_budget: BudgetAlias = None
    reasoning_budget_message: Annotated[Stop | None, Meta(description="Ends reasoning that is cut short.")] = None

    def sampling_numbers(self) -> dict[str, float]:
        """Those of `SAMPLING_FIELDS` that the request sets."""
        numbers = {name: value for name in SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        if self.repetition_penalty is not None:
            numbers.setdefault("repeat_penalty", self.repetition_penalty)
        return numbers

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]

    @property
    def effort(self) -> str | None:
        if self.reasoning and self.reasoning.effort:
            return self.reasoning.effort
        return self.reasoning_effort

    @property
    def hides_reasoning(self) -> bool:
        return self.include_reasoning is False or bool(self.reasoning and self.reasoning.exclude)

    @property
    def template_kwargs(self) -> JsonObject:
        """`chat_template_kwargs`, with `enable_thinking` from the first field that sets it."""
        switches = (
            self.enable_thinking,
            self.thinking.type != "disabled" if isinstance(self.thinking, ThinkingOptions) else self.thinking,
            self.reasoning.enabled if self.reasoning else None,
        )
        kwargs = self.chat_template_kwargs or {}
        for switch in switches:
            if switch is not None:
                return {"enable_thinking": switch} | kwargs
        return dict(kwargs)


class TextFormat(Struct, tag="text"):
    pass


class JsonObjectFormat(Struct, tag="json_object"):
    schema: JsonObject | None = None


class NamedSchema(Struct):
    schema: JsonObject | None = None
    strict: bool | None = None


class JsonSchemaFormat(Struct, tag="json_schema"):
    json_schema: NamedSchema | None = None
    schema: Annotated[JsonObject | None, Meta(description="llama-server takes it here too.")] = None


ResponseFormat = TextFormat | JsonObjectFormat | JsonSchemaFormat


def schema_of(response_format: ResponseFormat | None) -> JsonObject | None:
    match response_format:
        case JsonObjectFormat(schema):
            return schema or {"type": "object"}
        case JsonSchemaFormat(NamedSchema(schema)) | JsonSchemaFormat(None, schema):
            return {"type": "object"} if schema is None else schema
    return None


class StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionParams(GenerationParams, kw_only=True):
    """What chat completions, completions and llama-server's routes take besides."""

    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    # Those of llama-server:
    json_schema: JsonObject | None = None
    grammar: Annotated[str | None, Meta(description="GBNF.")] = None
    n_predict: Annotated[TokenCount, Meta(description="Another name for max_tokens.")] | None = None
    n_probs: Annotated[TopCount, Meta(description="How many alternatives to give for each token.")] | None = None
    return_progress: Annotated[bool | None, Meta(description="Stream the progress of the prefill.")] = None
    timings_per_token: bool | None = None

    @property
    def schema(self) -> JsonObject | None:
        schema = schema_of(self.response_format)
        return self.json_schema if schema is None else schema

    @property
    def has_strict_schema(self) -> bool:
        if isinstance(self.response_format, JsonSchemaFormat) and self.response_format.json_schema:
            return bool(self.response_format.json_schema.strict)
        return False

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


# From a request's fields to the engine's values


def resolve_sampling(params: GenerationParams, info: ModelInfo) -> Sampling:
    """Take each value from the request, or else from the model, or else leave the default."""
    values: dict[str, Any] = {
        name: SAMPLING_FIELDS[name].type(value) for name, value in info.sampling.items() if name in SAMPLING_FIELDS
    }
    values |= params.sampling_numbers()
    if params.dry_sequence_breakers is not None:
        values["dry_sequence_breakers"] = tuple(breaker for breaker in params.dry_sequence_breakers if breaker)
    seed = int(info.sampling.get("seed", RANDOM_SEED)) if params.seed is None else params.seed
    sampling = Sampling(
        seed=secrets.randbits(63) if seed == RANDOM_SEED else seed,
        cache_prompt=params.cache_prompt is not False,
        lora=_lora_scales(params.lora, info),
        ignore_eos=bool(params.ignore_eos),
        **values,
    )
    if params.samplers:
        return _keep_only_samplers(sampling, params.samplers)
    return sampling


async def resolve_logit_bias(params: GenerationParams, model: Model) -> dict[int, float]:
    """The bias of each token id. A text stands for all of its tokens."""
    if not params.logit_bias:
        return {}
    pairs = list(params.logit_bias.items()) if isinstance(params.logit_bias, dict) else params.logit_bias
    check_text_count((key for key, _ in pairs), "logit_bias")
    biases: dict[int, float] = {}
    for key, bias in pairs:
        if isinstance(bias, bool):
            bias = 0.0 if bias else -MAX_BIAS
        ids = [key] if isinstance(key, int) else (await model.tokenize([Text(key, False)], add_special=False)).ids
        biases |= dict.fromkeys(ids, max(-MAX_BIAS, min(MAX_BIAS, bias)))
    check_token_ids(biases, model.info, "logit_bias")
    return biases


def resolve_reasoning_budget(params: GenerationParams, info: ModelInfo) -> int | None:
    """The smallest budget that any field of the request sets, or else the configured one."""
    budgets = (
        params.reasoning_budget_tokens,
        params.reasoning_budget,
        params.thinking_budget_tokens,
        params.thinking_token_budget,
        params.thinking_budget,
        params.reasoning.max_tokens if params.reasoning else None,
        params.thinking.budget_tokens if isinstance(params.thinking, ThinkingOptions) else None,
    )
    if requested := [budget for budget in budgets if budget is not None and budget >= 0]:
        return min(requested)
    configured = info.sampling.get("reasoning_budget")
    return None if configured is None else int(configured)


def configured_max_tokens(info: ModelInfo) -> int | None:
    return int(info.sampling.get("max_tokens", 0)) or None


def token_limit(count: int | None, param: str) -> int | None:
    """A request's limit on its answer. Null and -1 both set none."""
    if count == 0:
        raise ApiError(f"`{param}` must be at least 1, or -1 for as many as the context holds.", param=param)
    return None if count == -1 else count


def check_token_ids(ids: Iterable[int], info: ModelInfo, param: str) -> None:
    largest = max(ids, default=0)
    if largest >= info.vocab_size:
        message = f"`{param}` has token id {largest}, but this model's ids run from 0 to {info.vocab_size - 1}."
        raise ApiError(message, param=param)


def check_text_count(ids_and_texts: Iterable[int | str], param: str) -> None:
    if sum(isinstance(item, str) for item in ids_and_texts) > limits.SEPARATE_TEXTS:
        raise ApiError(f"`{param}` has over {limits.SEPARATE_TEXTS} texts. Send token ids.", param=param)


def _lora_scales(requested: list[AdapterScale] | None, info: ModelInfo) -> tuple[float, ...] | None:
    """A scale for each of the model's adapters, or None if they are the configured ones."""
    if requested is None:
        return None
    scale_by_id = {adapter.id: adapter.scale for adapter in requested}
    largest_id = max(scale_by_id, default=-1)
    if largest_id >= len(info.adapters):
        message = f"`lora` names the adapter {largest_id}, but the model has {len(info.adapters)}. See /lora-adapters."
        raise ApiError(message, param="lora")
    scales = tuple(scale_by_id.get(index, 0.0) for index in range(len(info.adapters)))
    configured = tuple(adapter.scale for adapter in info.adapters)
    return None if scales == configured else scales


# llama-server's `samplers` says which samplers run, and in which order. Here they always run in its default order.


class Sampler(NamedTuple):
    letter: str
    names: tuple[str, ...]
    off: dict[str, Any]  # the values with which it does nothing
    needs_positive: bool = False  # any value up to 0 turns it off

    def is_active(self, sampling: Sampling) -> bool:
        if self.needs_positive:
            return all(getattr(sampling, name) > 0 for name in self.off)
        return any(getattr(sampling, name) != value for name, value in self.off.items())


SAMPLERS = (
    Sampler("e", ("penalties",), {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}),
    Sampler("d", ("dry",), {"dry_multiplier": 0.0}),
    Sampler("s", ("top_n_sigma",), {"top_n_sigma": -1.0}, needs_positive=True),
    Sampler("k", ("top_k",), {"top_k": 0}, needs_positive=True),
    Sampler("y", ("typ_p", "typ"), {"typical_p": 1.0}),
    Sampler("p", ("top_p", "nucleus"), {"top_p": 1.0}),
    Sampler("m", ("min_p",), {"min_p": 0.0}),
    Sampler("x", ("xtc",), {"xtc_probability": 0.0}),
    Sampler("t", ("temperature", "temp"), {"temperature": 1.0, "dynatemp_range": 0.0}),
)
SAMPLER_ORDER = ", ".join(sampler.names[0] for sampler in SAMPLERS)
INFILL_SAMPLER = "i"  # refused, since it would change the answer
SAMPLER_LETTERS = {name.replace("_", ""): sampler.letter for sampler in SAMPLERS for name in sampler.names}
SAMPLER_LETTERS |= {"infill": INFILL_SAMPLER, "adaptivep": "a", "tfsz": "f", "tfs": "f"}  # the last three stay off


def _keep_only_samplers(sampling: Sampling, samplers: list[str] | str) -> Sampling:
    letters = _sampler_letters(samplers)
    if sampling.mirostat:  # which takes the place of the list
        return sampling
    for sampler in SAMPLERS:
        if sampler.letter not in letters:
            sampling = replace(sampling, **sampler.off)

    our_order = [sampler.letter for sampler in SAMPLERS if sampler.is_active(sampling)]
    requested_order = [letter for letter in letters if letter in our_order]
    if INFILL_SAMPLER in letters or requested_order != our_order:
        message = f"`samplers` can leave samplers out, but their order is {SAMPLER_ORDER}. Keep to it, or leave it out."
        raise ApiError(message, code="unsupported_parameter", param="samplers")
    return sampling


def _sampler_letters(samplers: list[str] | str) -> list[str]:
    """Read letters, or names in a list or a text. A mistyped name is refused, since it would turn its sampler off."""
    if isinstance(samplers, str):
        if set(samplers) <= set(SAMPLER_LETTERS.values()):
            return list(samplers)
        samplers = samplers.replace(";", " ").split()
    letters = []
    for name in samplers:
        letter = SAMPLER_LETTERS.get(name.lower().replace("_", "").replace("-", ""))
        if not letter:
            raise ApiError(f"`samplers` has the unknown name {name[:32]!r}. Use {SAMPLER_ORDER}.", param="samplers")
        letters.append(letter)
    return letters
