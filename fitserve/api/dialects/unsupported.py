"""Fields that clients know and fitserve cannot honour. Ignoring one would give a silently wrong answer."""

from msgspec import Struct
from msgspec.structs import replace

from fitserve.api.http.body import Unsupported

_OFF = Unsupported(neutral=(False, {}))
_USE_SCHEMA = Unsupported("Use a JSON schema as the chat's `response_format`.")
_USE_SAMPLERS = "Use `temperature`, `top_k`, `top_p`, `min_p` and the penalties."
_USE_BIAS = Unsupported("Use `logit_bias` or `grammar`.")
_USE_COMPLETION = Unsupported("Use /completion with `return_tokens`.", (False,))
_USE_LIMIT = Unsupported("Use `max_tokens`, or in /v1/responses `max_output_tokens`.", (-1,))
_USE_CHAT = Unsupported("Use /v1/chat/completions.")
_ONE_CHOICE = Unsupported("Use `n`, with /v1/chat/completions or /v1/completions.", (1,))
_TEXT_ONLY = "Answers are text."
_CONFIGURED_TEMPLATE = Unsupported("Name a template with --chat-template-file when the server starts.")
_NO_BUDGET = Unsupported("Only a chat template shows where reasoning is. Use /v1/chat/completions.", (-1,))
_LAZY_GRAMMAR = Unsupported("Use `tools`, or a `grammar` for the whole answer.", (False,))

_VLLM = {
    "use_beam_search": Unsupported(_USE_SAMPLERS, (False,)),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex"), _USE_SCHEMA),
    "structured_outputs": _USE_SCHEMA,
    "min_tokens": Unsupported("Use `ignore_eos` for an answer of a fixed length.", (0,)),
    "prompt_logprobs": Unsupported(),
    "logprob_token_ids": Unsupported("Use `top_logprobs`."),
    "stop_token_ids": Unsupported("Use `stop`."),
    "include_stop_str_in_output": Unsupported("/completion gives it as `stopping_word`.", (False,)),
    "truncate_prompt_tokens": Unsupported("Shorten the prompt."),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors"), _USE_BIAS),
    "skip_special_tokens": Unsupported(_USE_COMPLETION.advice, (True,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), _USE_COMPLETION),
    "repetition_detection": Unsupported("Use `dry_multiplier`."),
    **dict.fromkeys(("prompt_embeds", "vllm_xargs", "kv_transfer_params", "watermarking"), _OFF),
}
_LLAMA_SERVER = {
    "min_keep": Unsupported(_USE_SAMPLERS, (0, 1)),
    "adaptive_target": Unsupported(_USE_SAMPLERS, off_if_negative=True),
    "n_indent": Unsupported("Use `stop`.", (0,)),
    "t_max_predict_ms": Unsupported("Limit the tokens, or hang up.", (0,), off_if_negative=True),
    **dict.fromkeys(("grammar_lazy", "grammar_triggers", "preserved_tokens"), _LAZY_GRAMMAR),
    "image_data": _USE_CHAT,
    "reasoning_control": Unsupported("Use `reasoning_budget_tokens`.", (False,)),
}
_OPENROUTER = {
    "top_a": Unsupported(_USE_SAMPLERS, (0,)),
    "models": Unsupported("Name one `model`."),
    "transforms": Unsupported("Shorten the prompt."),
    "plugins": Unsupported("Offer them as functions in `tools`."),
    "preset": Unsupported("Send its settings with the request."),
    "image_config": Unsupported(_TEXT_ONLY),
}
# Fields that some of our routes have. `refused_in` leaves each to the routes that do.
ELSEWHERE = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"), _USE_LIMIT),
    **dict.fromkeys(("grammar", "json_schema"), _USE_SCHEMA),
    "response_format": Unsupported(_USE_CHAT.advice, ({"type": "text"},)),
    **dict.fromkeys(("n", "n_cmpl", "best_of"), _ONE_CHOICE),
    **dict.fromkeys(("logprobs", "top_logprobs", "n_probs"), Unsupported("/docs says how to get logprobs.", (0,))),
    "post_sampling_probs": Unsupported("Use /completion.", (False,)),
    **dict.fromkeys(("echo", "suffix"), Unsupported("Use /v1/completions.", (False,))),
    **dict.fromkeys(("messages", "tools"), _USE_CHAT),
    "continue_final_message": Unsupported(_USE_CHAT.advice, (False,)),
    "stop_sequences": Unsupported("Use `stop`."),
}
_GENERATION = _VLLM | _LLAMA_SERVER | _OPENROUTER | ELSEWHERE

CONVERSATION = _GENERATION | {
    "audio": Unsupported(_TEXT_ONLY),
    "modalities": Unsupported(_TEXT_ONLY, (["text"],)),
    "function_call": Unsupported("Use `tool_choice`.", ("none", "auto")),
    "functions": Unsupported("Use `tools`."),
    "moderation": Unsupported(),
    "verbosity": Unsupported("Ask for it in the prompt.", ("medium",)),
    "web_search_options": Unsupported("Offer search as a function in `tools`."),
    "add_special_tokens": Unsupported("The chat template adds them.", (False,)),
    "chat_template": _CONFIGURED_TEMPLATE,
    "documents": Unsupported("Put them in a message, or in `chat_template_kwargs`."),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), Unsupported("Scale the images yourself.", ({},))),
    "return_prompt_text": Unsupported("Use /apply-template.", (False,)),
    "reasoning_format": Unsupported("Reasoning always comes apart from the content.", ("auto", "deepseek")),
}
RAW_PROMPT = _GENERATION | {
    "add_special_tokens": Unsupported("Send token ids.", (True,)),
    **dict.fromkeys(("reasoning_budget_tokens", "reasoning_budget"), _NO_BUDGET),
    **dict.fromkeys(("thinking_budget_tokens", "thinking_token_budget", "thinking_budget"), _NO_BUDGET),
    "reasoning": replace(_NO_BUDGET, member="max_tokens"),
    "thinking": replace(_NO_BUDGET, member="budget_tokens"),
}
_EMBEDDINGS_AND_RERANKING = {
    "chat_template": _CONFIGURED_TEMPLATE,
    "add_special_tokens": Unsupported("Send token ids, with `own_token_ids`.", (True,)),
}
_UNIT_LENGTH = "Vectors have unit length."
EMBEDDINGS = _EMBEDDINGS_AND_RERANKING | {
    **dict.fromkeys(("normalize", "use_activation"), Unsupported(_UNIT_LENGTH, (True,))),
    "embd_normalize": Unsupported(_UNIT_LENGTH, (2,)),
    "embed_dtype": Unsupported("Vectors are of float32.", ("float32",)),
    "endianness": Unsupported("Base64 is little-endian.", ("native", "little")),
    "padding": Unsupported(neutral=("do_not_pad", False)),
    **dict.fromkeys(("input_type", "prompt_name"), Unsupported("Put the model's prefix for it before each input.")),
    "messages": Unsupported("Use `input`."),
}
RERANKING = _EMBEDDINGS_AND_RERANKING | {
    "max_tokens_per_query": Unsupported("Shorten the query.", (0,)),
    "use_activation": Unsupported("Scores are the model's own.", (False,)),
    "instruction": Unsupported("Put it in the query."),
}
# For the routes that only count or show a prompt.
CHANGES_THE_PROMPT = {name: CONVERSATION[name] for name in ("chat_template", "documents", "functions")}


def refused_in(body_type: type[Struct], fields: dict[str, Unsupported]) -> dict[str, Unsupported]:
    """These fields, less those of `ELSEWHERE` that the route's body has."""
    supported = ELSEWHERE.keys() & body_type.__struct_fields__
    return {name: field for name, field in fields.items() if name not in supported}
