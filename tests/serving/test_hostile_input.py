"""Input that crashes or swells the real tokenizer, grammar compiler and template engine."""

import openai
import pytest

from tests import rig
from tests.rig import hostile
from tests.rig.server import serve, wait_until
from tests.serving.support import complete

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    container = rig.Container(folder / "cgroup", 1500)
    flags = "--threads=1", "-c=2048", f"--chat-template-file={hostile.quadratic_template()}"
    with serve(
        hostile.with_recursing_tokenizer(folder / "m.gguf"), *flags, folder=folder, container=container
    ) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    assert complete(shared_server).usage.completion_tokens == 4
    assert (shared_server.metric("worker_restarts_total"), shared_server.metric("fallbacks_total")) == (0, 0)


def with_schema(server, schema):
    return complete(server, extra_body={"response_format": hostile.schema_format(schema)})


def test_a_chain_of_references_is_refused_and_a_short_one_is_not(server):
    with pytest.raises(openai.BadRequestError, match=r"the schema.* crashes"):
        with_schema(server, hostile.chain_of_references())
    assert with_schema(server, hostile.chain_of_references(90)).choices[0].text.startswith("[")


def test_a_long_word_is_tokenized_and_an_endless_one_refused(server):
    tokens = server.http.post("/tokenize", json={"content": hostile.LONG_WORD}).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json()["content"] == hostile.LONG_WORD
    assert server.http.post("/tokenize", json={"content": hostile.LONG_WORD * 25}).status_code == 400


def test_a_long_word_that_a_schema_forces_in_mid_answer_is_written(server):
    schema = {
        "type": "array",
        "prefixItems": [{"type": "boolean"}, {"const": "é" + hostile.LONG_WORD * 2}],
        "minItems": 2,
    }
    answer = complete(server, tokens=12, extra_body={"response_format": hostile.schema_format(schema)})
    assert '"éac' in answer.choices[0].text


def test_a_huge_prompt_is_refused_within_the_containers_limit(server):
    with pytest.raises(openai.BadRequestError, match="more than 2048 tokens"):
        complete(server, "a" * (16 * 2**20))
    with pytest.raises(openai.APIStatusError, match=r"413.*give the server more memory"):
        complete(server, "a" * (60 * 2**20))


def test_a_slow_template_holds_up_nobody_and_stops_when_its_client_leaves(server):
    def rendering():
        return [child for child in server.workers()[0].children(recursive=True) if child.nice()]

    with hostile.raw_request(server.port, "/v1/chat/completions", {"messages": hostile.many_turns(20_001)}):
        (process,) = wait_until(rendering)
        assert server.client.chat.completions.create(model="any", messages=hostile.many_turns(1), max_tokens=1).choices
    wait_until(lambda: not process.is_running())
