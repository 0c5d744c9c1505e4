"""Frameworks, with their own defaults and the schemas that they write."""

from decimal import Decimal
from typing import Literal

import openai
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.core.llms import ChatMessage
from llama_index.core.tools import FunctionTool
from llama_index.llms.openai_like import OpenAILike
from pydantic import BaseModel, Field
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.heavy.converted import embedding_model
from tests.heavy.support import MAY_BUILD_MODELS, ONE_THREAD
from tests.rig import model
from tests.rig.server import serve

FRANCE, WEATHER = "What is the capital of France?", "What is the temperature in Paris?"


class Capital(BaseModel):
    """Pydantic gives a Decimal a lookahead, and a nested model a reference."""

    class Place(BaseModel):
        continent: Literal["Europe", "Asia"]

    city: str = Field(max_length=12)
    place: Place
    rank: Literal[1, 2] | None


class Bill(BaseModel):
    total: Decimal


def get_temperature(city: str) -> str:
    """The temperature in a city."""
    return f"It is 23 degrees in {city}."


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    flags = "--context=2048", "--temperature=0", "--max-tokens=80", ONE_THREAD
    with serve(model("smollm2-135m"), *flags, folder=tmp_path_factory.mktemp("clients")) as server:
        yield f"{server.url}/v1"


def test_langchain(url):
    chat, weather = ChatOpenAI(model="any", base_url=url, api_key="unused", max_retries=0), tool(get_temperature)
    assert "Paris" in chat.invoke(FRANCE).content
    messages, asking = [HumanMessage(WEATHER)], chat.bind_tools([weather], tool_choice="get_temperature")
    asked = asking.invoke(messages)
    (call,) = asked.tool_calls
    assert (call["name"], call["args"]) == ("get_temperature", {"city": "Paris"})
    assert asked.response_metadata["finish_reason"] == "tool_calls"

    first, *rest = asking.stream(messages)
    assert [streamed["args"] for streamed in sum(rest, first).tool_calls] == [call["args"]]

    answer = chat.bind_tools([weather]).invoke([*messages, asked, weather.invoke(call)])
    assert "23" in answer.content and not answer.tool_calls
    assert isinstance(chat.with_structured_output(Capital).invoke(FRANCE), Capital)
    assert chat.bind_tools([Bill], tool_choice="Bill").invoke("The total is 12.").tool_calls[0]["args"].keys() == {
        "total"
    }


def test_llamaindex(url):
    llm = OpenAILike(model="any", api_base=url, api_key="unused", is_chat_model=True, is_function_calling_model=True)
    assert "Paris" in llm.chat([ChatMessage(role="user", content=FRANCE)]).message.content
    called = llm.predict_and_call([FunctionTool.from_defaults(get_temperature)], WEATHER, tool_required=True)
    assert called.response == "It is 23 degrees in Paris."
    assert isinstance(llm.as_structured_llm(Capital).complete(FRANCE).raw, Capital)


def test_pydantic_ai(url):
    llm = OpenAIChatModel("any", provider=OpenAIProvider(base_url=url, api_key="unused"))
    assert "Paris" in pydantic_ai.Agent(llm).run_sync(FRANCE).output
    assert pydantic_ai.Agent(llm, output_type=get_temperature).run_sync(WEATHER).output == "It is 23 degrees in Paris."
    for output in (Capital, pydantic_ai.NativeOutput(Capital)):
        assert isinstance(pydantic_ai.Agent(llm, output_type=output).run_sync(FRANCE).output, Capital)


@MAY_BUILD_MODELS
def test_only_the_models_own_token_ids_are_embedded(tmp_path):
    with serve(embedding_model(), ONE_THREAD, folder=tmp_path) as server:
        options = {"base_url": f"{server.url}/v1", "api_key": "unused", "check_embedding_ctx_length": False}
        vector = pytest.approx(OpenAIEmbeddings(**options).embed_query("hello world"), abs=1e-3)

        def embedded(ids, **more):
            return (
                server.client.embeddings.create(model="any", input=ids, encoding_format="float", extra_body=more)
                .data[0]
                .embedding
            )

        # Ids of cl100k_base, as LangChain sends them by default: within this model's range, and beyond it.
        for foreign in ([15339, 1917], [791, 8415, 7731, 389, 279, 5634, 13], [9906, 90000], [7592, 2088]):
            with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
                embedded([foreign])
        assert embedded([[101, 7592, 2088, 102]]) == vector
        assert embedded([[7592, 2088]], own_token_ids=True) != vector
