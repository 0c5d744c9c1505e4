"""Fields that clients know and fitserve cannot honour. Ignoring one would give a silently wrong answer."""

from msgspec import Struct

from fitserve.api.errors import ApiError


class Unsupported(Struct, frozen=True):
    advice: str = "Leave it out."
    neutral: tuple[object, ...] = ()  # values that ask for nothing, besides null, "" and []

    def check(self, name: str, value: object) -> None:
        if value not in (None, "", [], *self.neutral):
            raise ApiError(f"`{name}` is not supported. {self.advice}", code="unsupported_parameter", param=name)


_OTHER_SAMPLER = "Use `temperature`, `top_k`, `top_p`, `min_p` and the penalties."
_USE_SCHEMA = Unsupported("Use a JSON schema as the chat's `response_format`.")

# Those of llama-server and vLLM.
GENERATION = {
    "dry_multiplier": Unsupported(_OTHER_SAMPLER, (0,)),
    "dynatemp_range": Unsupported(_OTHER_SAMPLER, (0,)),
    "mirostat": Unsupported(_OTHER_SAMPLER, (0,)),
    "top_n_sigma": Unsupported(_OTHER_SAMPLER, (0, -1)),
    "typical_p": Unsupported(_OTHER_SAMPLER, (1,)),
    "use_beam_search": Unsupported(_OTHER_SAMPLER, (False,)),
    "xtc_probability": Unsupported(_OTHER_SAMPLER, (0,)),
    "grammar": _USE_SCHEMA,
    "guided_choice": _USE_SCHEMA,
    "guided_grammar": _USE_SCHEMA,
    "guided_json": _USE_SCHEMA,
    "guided_regex": _USE_SCHEMA,
    "json_schema": _USE_SCHEMA,
    "structured_outputs": _USE_SCHEMA,
    "lora": Unsupported("Merge the adapter into the model."),
    "min_tokens": Unsupported("Use `ignore_eos` for an answer of a fixed length.", (0,)),
    "n_predict": Unsupported("Use `max_tokens`.", (-1,)),
    "n_probs": Unsupported("Use `logprobs`.", (0,)),
    "prompt_logprobs": Unsupported(),
    "stop_token_ids": Unsupported("Use `stop`."),
    "truncate_prompt_tokens": Unsupported("Shorten the prompt."),
}

COMPLETIONS = GENERATION | {"suffix": Unsupported("Put the model's own fill-in-the-middle tokens in `prompt`.")}

EMBEDDINGS = {"truncate_prompt_tokens": Unsupported("Shorten the input.")}
