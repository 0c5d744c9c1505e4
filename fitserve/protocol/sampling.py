"""The sampling parameters. Each is declared once, with its range, for requests, the configuration and the worker."""

from typing import Annotated, NamedTuple, get_args, get_type_hints

from msgspec import Struct

from fitserve.protocol.tokens import ReasoningBudget

INT32_MAX = 2**31 - 1


class Range(NamedTuple):
    """Marks a number of `Sampling` that a request or the configuration may set. Both bounds are allowed."""

    minimum: float
    maximum: float
    help: str


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the next token is chosen. The defaults are llama-server's.

    Random draws depend only on the seed and the position in the answer, so a replay draws the same tokens.
    """

    seed: int = 0  # any signed or unsigned 64-bit number
    temperature: Annotated[float, Range(0, 100, "randomness; 0 always takes the likeliest token")] = 0.8
    top_k: Annotated[int, Range(-1, INT32_MAX, "keep this many tokens; 0 or -1 keeps all")] = 40
    top_p: Annotated[float, Range(0, 1, "keep the likeliest tokens up to this total probability")] = 0.95
    min_p: Annotated[float, Range(0, 1, "drop tokens below this share of the likeliest one's probability")] = 0.05
    repeat_penalty: Annotated[float, Range(0.01, 100, "divides the odds of recent tokens; 1 is off")] = 1.0
    repeat_last_n: Annotated[int, Range(-1, INT32_MAX, "tokens that repeat_penalty looks back; -1 is all")] = 64
    # These two count the whole answer so far, as OpenAI's do.
    presence_penalty: Annotated[float, Range(-2, 2, "penalty for a token that has appeared")] = 0.0
    frequency_penalty: Annotated[float, Range(-2, 2, "penalty for each time that a token has appeared")] = 0.0
    typical_p: Annotated[float, Range(0, 1, "locally typical sampling; 1 is off")] = 1.0
    top_n_sigma: Annotated[float, Range(-1, 100, "keep logits within so many deviations of the best; -1 is off")] = -1.0
    xtc_probability: Annotated[float, Range(0, 1, "how often XTC drops the likeliest tokens; 0 is off")] = 0.0
    xtc_threshold: Annotated[float, Range(0, 1, "the probability from which XTC drops a token")] = 0.1
    dynatemp_range: Annotated[float, Range(0, 10, "how far the temperature follows the entropy; 0 is off")] = 0.0
    dynatemp_exponent: Annotated[float, Range(0, 100, "how steeply the temperature follows the entropy")] = 1.0
    dry_multiplier: Annotated[float, Range(0, 100, "DRY's penalty for repeating a sequence; 0 is off")] = 0.0
    dry_base: Annotated[float, Range(0, 100, "how DRY's penalty grows with each further token")] = 1.75
    dry_allowed_length: Annotated[int, Range(0, INT32_MAX, "the longest repeat that DRY does not penalize")] = 2
    dry_penalty_last_n: Annotated[int, Range(-1, INT32_MAX, "tokens that DRY looks back; -1 is all")] = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    mirostat: Annotated[int, Range(0, 2, "Mirostat 1 or 2; 0 is off")] = 0
    mirostat_tau: Annotated[float, Range(0, 100, "Mirostat's target surprise")] = 5.0
    mirostat_eta: Annotated[float, Range(0, 10, "Mirostat's learning rate")] = 0.1
    logit_bias: dict[int, float] = {}
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report; None reports no logprobs at all
    scores_prompt: bool = False  # the prompt's tokens are reported before the answer's, with their logprobs
    grammar: str | None = None  # in llguidance's Lark dialect
    reasoning_budget: ReasoningBudget | None = None
    logprobs_after_sampling: bool = False  # of the candidates that the samplers left, and not of the model
    cache_prompt: bool = True
    cache_scope: str = ""  # prefixes are shared only within one
    lora: tuple[float, ...] | None = None  # a scale for each adapter; None is the configured ones

    @property
    def uses_other_samplers(self) -> bool:
        """Whether it needs more than the penalties, top-k, top-p, min-p and the temperature."""
        filters = self.typical_p < 1 or self.top_n_sigma > 0 or self.xtc_probability
        return bool(filters or self.dynatemp_range or self.dry_multiplier or self.mirostat)


class SamplingField(NamedTuple):
    name: str
    type: type[int] | type[float]
    default: float
    minimum: float
    maximum: float
    help: str


def _fields_with_a_range() -> dict[str, SamplingField]:
    defaults = Sampling()
    fields = {}
    for name, hint in get_type_hints(Sampling, include_extras=True).items():
        match get_args(hint):
            case (number_type, Range(minimum, maximum, help)):
                fields[name] = SamplingField(name, number_type, getattr(defaults, name), minimum, maximum, help)
    return fields


# The fields of a request, the keys of the configuration and the manual's tables follow from this.
SAMPLING_FIELDS = _fields_with_a_range()
