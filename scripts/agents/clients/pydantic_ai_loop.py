"""pydantic-ai must finish a tool loop, on both of OpenAI's APIs. The model chooses the call itself."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

asked: list[str] = []


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    asked.append(city)
    return "17 degrees Celsius"


for api in (OpenAIChatModel, OpenAIResponsesModel):
    asked.clear()
    model = api("any", provider=OpenAIProvider(base_url="http://127.0.0.1:8000/v1", api_key="none"))
    answer = Agent(model, tools=[get_temperature]).run_sync("What is the temperature in Oslo?").output
    print(f"{api.__name__}: called with {asked}, and answered {answer!r}")
    assert asked == ["Oslo"]
    assert "17" in answer
