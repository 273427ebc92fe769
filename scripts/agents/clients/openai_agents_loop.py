"""The OpenAI Agents SDK must finish a streamed tool loop, on both APIs. The model chooses the call itself."""

import asyncio

from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

asked: list[str] = []


@function_tool
def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    asked.append(city)
    return "17 degrees Celsius"


async def main() -> None:
    set_tracing_disabled(True)  # traces go to OpenAI
    client = AsyncOpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
    for api in (OpenAIResponsesModel, OpenAIChatCompletionsModel):
        asked.clear()
        agent = Agent(name="Assistant", model=api("any", client), tools=[get_temperature])
        run = Runner.run_streamed(agent, "What is the temperature in Oslo?")
        async for _ in run.stream_events():
            pass
        print(f"{api.__name__}: called with {asked}, and answered {run.final_output!r}")
        assert asked == ["Oslo"]
        assert "17" in run.final_output


asyncio.run(main())
