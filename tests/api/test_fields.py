"""A field that would change the answer is honoured, or is refused by name."""

import logging

import pytest

from fitserve.api import limits
from fitserve.protocol.sampling import SAMPLING_FIELDS
from tests.api.asking import GENERATING_ROUTES, user
from tests.rig.server import wait_until

ROUTES = GENERATING_ROUTES | {"/completion": {"prompt": "Hi"}}
CONVERSATIONS = [route for route in GENERATING_ROUTES if route != "/v1/completions"]
CHAT = "/v1/chat/completions"
# With a value that asks for something, and one that does not.
EVERYWHERE = {
    "bad_words": (["g"], []),
    "allowed_token_ids": ([5], None),
    "include_stop_str_in_output": (True, False),
    "skip_special_tokens": (False, True),
    "return_token_ids": (True, False),
    "min_keep": (5, 0),
    "n_indent": (4, 0),
    "t_max_predict_ms": (100, -1),
    "adaptive_target": (0.5, -0.01),
    "grammar_lazy": (True, False),
    "top_a": (0.2, 0),
    "transforms": (["middle-out"], []),
    "vllm_xargs": ({"a": 1}, {}),
}


def post(stage, route, **fields):
    return stage.http.post(route, json={"model": "talker"} | ROUTES.get(route, {}) | fields)


def sampling(stage, route=CHAT, **fields):
    assert post(stage, route, **fields).status_code == 200
    return stage.models.answers[-1].sampling


@pytest.mark.parametrize("route", ROUTES)
def test_other_servers_fields_are_refused_unless_they_ask_for_nothing(stage, route):
    for name, (asking, _) in EVERYWHERE.items():
        refusal = post(stage, route, **{name: asking})
        assert (refusal.status_code, f"`{name}`" in refusal.text) == (400, True)
    assert post(stage, route, **{name: neutral for name, (_, neutral) in EVERYWHERE.items()}).status_code == 200


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/responses", {"max_tokens": 5}),
        ("/v1/messages", {"response_format": {"type": "json_object"}}),
        ("/v1/messages", {"n": 2}),
        ("/v1/completions", {"max_completion_tokens": 5}),
        ("/v1/completions", {"thinking_budget_tokens": 5}),
        ("/completion", {"logprobs": 2}),
        (CHAT, {"echo": True}),
        (CHAT, {"chat_template": "{{ messages }}"}),
        (CHAT, {"reasoning_format": "none"}),
        (CHAT, {"samplers": ["temperature", "top_k"]}),
        ("/apply-template", {"documents": [{"text": "a"}], "messages": user("Hi")}),
        ("/v1/embeddings", {"embd_normalize": -1, "input": "a"}),
        ("/v1/embeddings", {"input_type": "query", "input": "a"}),
        ("/v1/rerank", {"max_tokens_per_query": 5, "query": "a", "documents": ["b"]}),
    ],
)
def test_a_field_of_another_route_is_refused(stage, route, fields):
    refusal = post(stage, route, **fields)
    assert (refusal.status_code, f"`{next(iter(fields))}`" in refusal.text) == (400, True)


@pytest.mark.parametrize("route", ROUTES)
def test_every_sampling_field_reaches_the_worker_within_its_range(stage, route):
    for bound in ("minimum", "maximum"):
        sent = {name: getattr(field, bound) for name, field in SAMPLING_FIELDS.items()}
        received = sampling(stage, route, **sent)
        assert {name: getattr(received, name) for name in sent} == sent


def test_a_sampling_field_outside_its_range_is_refused(stage):
    for name, field in SAMPLING_FIELDS.items():
        for value in (field.minimum - 1, field.maximum + 1):
            assert post(stage, CHAT, **{name: value}).json()["error"]["param"] == name


@pytest.mark.parametrize("route", ROUTES)
def test_logit_bias_is_an_object_or_a_list_of_pairs_on_every_route(stage, route):
    assert sampling(stage, route, logit_bias={"5": 1.5}).logit_bias == {5: 1.5}
    pairs = [[5, 1.5], [6, False], [7, 1000], ["ab", -2]]
    assert sampling(stage, route, logit_bias=pairs).logit_bias == {5: 1.5, 6: -100, 7: 100, ord("a"): -2, ord("b"): -2}
    for bad_pairs in ([[256, 1]], [[-1, 1]], [[5]], [["a", 1]] * (limits.SEPARATE_TEXTS + 1)):
        refusal = post(stage, route, logit_bias=bad_pairs)
        assert (refusal.status_code, "`logit_bias" in refusal.text) == (400, True)


def test_samplers_that_are_left_out_are_off_and_idle_ones_may_stand_anywhere(stage):
    for samplers in (["top-k", "Temp"], "kt", "top_k;temperature"):
        chosen = sampling(stage, samplers=samplers, repeat_penalty=1.2)
        assert (chosen.top_k, chosen.temperature) == (7, 0.25)
        assert (chosen.top_p, chosen.min_p, chosen.repeat_penalty) == (1, 0, 1)
    mistyped = stage.http.post(CHAT, json={"model": "talker", "messages": user("Hi"), "samplers": ["temprature"]})
    assert mistyped.status_code == 400 and "'temprature'" in mistyped.text
    of_a_preset = ["penalties", "dry", "top_k", "typ_p", "tfs_z", "xtc", "top_p", "min_p", "temperature", "adaptive_p"]
    assert sampling(stage, samplers=of_a_preset, seed=1, top_n_sigma=-1) == sampling(stage, seed=1)


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_every_spelling_of_a_budget_reaches_the_worker_in_every_dialect(stage, route):
    names = ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget", "thinking_budget")
    nested = [{"reasoning": {"max_tokens": 5}}, {"thinking": {"type": "enabled", "budget_tokens": 5}}]
    for fields in (*({name: 5} for name in names), *nested):
        budget = sampling(stage, route, **fields).reasoning_budget
        assert (budget.tokens, budget.closer) == (5, "</think>")
    assert sampling(stage, route, reasoning_budget_tokens=-1).reasoning_budget is None


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_openrouters_words_for_reasoning_are_honoured(stage, route):
    stage.models.steps = ["<think>", "Hmm", "</think>", "Yes"]
    assert "Hmm" in post(stage, route, reasoning={"effort": "low"}).text
    assert "[effort low]" in stage.models.prompt_text
    for fields in ({"reasoning": {"exclude": True}}, {"include_reasoning": False}):
        answer = post(stage, route, **fields).text
        assert "Yes" in answer and "Hmm" not in answer


def test_a_refusals_log_line_gives_the_reason_and_nothing_of_the_request(stage, caplog):
    caplog.set_level(logging.INFO, "fitserve")
    tool = {"type": "function", "function": {"name": "it's secret: 1. secret"}}
    reasons = {
        "unsupported_parameter: `top_a` is not supported": {"top_a": 1},
        "model_not_found: The model [...] does not exist": {"model": "secret"},
        "invalid_request: Invalid `messages[0].role`": {"messages": [{"role": "secret"}]},
        "invalid_request: [...] cannot name a tool": {"tools": [tool]},
        "invalid_request: `grammar` is not GBNF with a `root` rule": {"grammar": "secret ::= ("},
    }
    for reason, fields in reasons.items():
        request = post(stage, CHAT, **fields).headers["x-request-id"]
        assert wait_until(lambda id=request: [line for line in caplog.messages if id in line])[0].endswith(
            f"; {reason}"
        )
    assert "secret" not in caplog.text


@pytest.mark.parametrize("route", ["/v1/completions", "/completion"])
def test_a_budget_inside_an_object_is_refused_where_no_template_shows_the_reasoning(stage, route):
    def post(**fields):
        return stage.http.post(route, json={"model": "talker", "prompt": "Hi", **fields})

    assert post(reasoning={"max_tokens": 4}).json()["error"]["param"] == "reasoning.max_tokens"
    assert post(thinking={"type": "enabled", "budget_tokens": 4}).json()["error"]["param"] == "thinking.budget_tokens"
    assert post(reasoning={"effort": "low"}, thinking=False).status_code == 200
