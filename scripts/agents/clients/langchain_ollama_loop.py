"""LangChain's classes for Ollama: a tool loop, a stream with reasoning, a schema and a plain prompt."""

from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaLLM
from pydantic import BaseModel

SERVER = {"base_url": "http://127.0.0.1:8000", "model": "tiny", "validate_model_on_init": True}


@tool
def get_weather(city: str, days: int) -> str:
    """Get the forecast."""
    return "windy" if (city, days) == ("Oslo", 3) else "sunny"


class Place(BaseModel):
    city: Literal["Oslo", "Lima"]


chat = ChatOllama(**SERVER, reasoning=True, num_ctx=4096, keep_alive="10m")
messages = [HumanMessage("Weather in Oslo for 3 days?")]
messages.append(chat.bind_tools([get_weather]).invoke(messages))
messages += [get_weather.invoke(call) for call in messages[-1].tool_calls]
answer = chat.bind_tools([get_weather]).invoke(messages)
assert answer.content == "It will be windy.", answer

first, *others = chat.stream("Count to 5.")
whole = sum(others, first)
assert whole.content == "1, 2, 3, 4, 5.", whole
assert whole.additional_kwargs["reasoning_content"], whole
assert whole.usage_metadata["output_tokens"] > 5, whole

assert isinstance(chat.with_structured_output(Place).invoke("Say Oslo."), Place)
assert OllamaLLM(**SERVER).invoke("Say Oslo.") == "Oslo."
print("A tool loop, a stream, a schema and a plain prompt work.")
