"""LangChain's client of Ollama's API, with its own defaults."""

from typing import Literal

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaEmbeddings
from pydantic import BaseModel

from tests.heavy.converted import embedding_model
from tests.heavy.support import MAY_BUILD_MODELS, ONE_THREAD
from tests.rig import model
from tests.rig.server import serve

FRANCE = "What is the capital of France?"


class Capital(BaseModel, extra="forbid"):
    city: Literal["Paris", "Oslo"]


@tool
def get_temperature(city: str) -> str:
    """The temperature in a city."""
    return f"It is 23 degrees in {city}."


def test_chat(tmp_path):
    with serve(model("smollm2-135m"), "--context=1024", ONE_THREAD, folder=tmp_path) as server:
        options = {"temperature": 0, "num_predict": 40, "num_ctx": 4096, "validate_model_on_init": True}
        chat = ChatOllama(model="smollm2-135m", base_url=server.url, **options)
        answer = chat.invoke(FRANCE)
        assert "Paris" in answer.content and answer.usage_metadata["output_tokens"] > 0
        assert chat.with_structured_output(Capital).invoke(FRANCE) == Capital(city="Paris")

        asked = AIMessage("", tool_calls=[{"name": "get_temperature", "args": {"city": "Paris"}, "id": "1"}])
        history = [HumanMessage("How warm is Paris?"), asked, get_temperature.invoke(asked.tool_calls[0])]
        assert "23" in chat.bind_tools([get_temperature]).invoke(history).content


@MAY_BUILD_MODELS
def test_embeddings_are_those_of_the_other_dialect(tmp_path):
    with serve(embedding_model(), ONE_THREAD, folder=tmp_path) as server:
        expected = server.client.embeddings.create(model="any", input="hello", encoding_format="float").data[0]
        vector = OllamaEmbeddings(model="any", base_url=server.url).embed_query("hello")
        assert vector == pytest.approx(expected.embedding, abs=1e-3)
        assert server.http.post("/api/show", json={"model": "any"}).json()["capabilities"] == ["embedding"]
