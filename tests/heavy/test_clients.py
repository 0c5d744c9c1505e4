from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.heavy.support import ONE_THREAD
from tests.rig import model
from tests.rig.server import serve


@tool
def get_temperature(city: str) -> str:
    """The temperature in a city."""
    return f"It is 23 degrees in {city}."


def test_langchain_completes_a_tool_round_trip(tmp_path):
    with serve(model("smollm2-135m"), "--context=1024", ONE_THREAD, folder=tmp_path) as server:
        chat = ChatOpenAI(
            model="smollm2-135m",
            base_url=f"{server.url}/v1",
            api_key="unused",
            temperature=0,
            max_tokens=60,
            max_retries=0,
        )
        messages = [HumanMessage("What is the temperature in Paris?")]
        asking = chat.bind_tools([get_temperature], tool_choice="get_temperature")
        asked = asking.invoke(messages)
        (call,) = asked.tool_calls
        assert (call["name"], call["args"]) == ("get_temperature", {"city": "Paris"})
        assert asked.response_metadata["finish_reason"] == "tool_calls"

        first, *rest = asking.stream(messages)
        assert [streamed["args"] for streamed in sum(rest, first).tool_calls] == [call["args"]]

        answer = chat.bind_tools([get_temperature]).invoke([*messages, asked, get_temperature.invoke(call)])
        assert "23" in answer.content
        assert not answer.tool_calls
