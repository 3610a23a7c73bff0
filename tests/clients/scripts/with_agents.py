"""The OpenAI Agents SDK, on its default Responses API and on chat completions."""

import asyncio

from agents import (
    Agent,
    ModelSettings,
    OpenAIProvider,
    RunConfig,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from errands import (
    CAPITAL,
    INTRODUCTION,
    LIMITS,
    MODEL,
    PERSON,
    RECALL,
    WEATHER,
    Person,
    get_weather,
    report,
)

set_tracing_disabled(True)

assistant = Agent(name="Assistant", instructions="Answer briefly.")
forecaster = Agent(name="Forecaster", tools=[function_tool(get_weather)])


def summary(result):
    return {
        "text": result.final_output,
        "items": [item.type for item in result.new_items],
        "tool_outputs": [i.output for i in result.new_items if i.type == "tool_call_output_item"],
        "agent": result.last_agent.name,
        "output_tokens": result.context_wrapper.usage.output_tokens,
    }


def tool(config):
    return summary(Runner.run_sync(forecaster, WEATHER, run_config=config))


def streamed_tool(config):
    async def follow():
        result = Runner.run_streamed(forecaster, WEATHER, run_config=config)
        pieces = [
            event.data.delta
            async for event in result.stream_events()
            if event.type == "raw_response_event"
            and event.data.type == "response.output_text.delta"
        ]
        return summary(result) | {"pieces": pieces}

    return asyncio.get_event_loop().run_until_complete(follow())


def structured(config):
    extractor = assistant.clone(output_type=Person)
    return Runner.run_sync(extractor, PERSON, run_config=config).final_output.model_dump()


def history(config):
    first = Runner.run_sync(assistant, INTRODUCTION, run_config=config)
    turns = [*first.to_input_list(), {"role": "user", "content": RECALL}]
    return summary(Runner.run_sync(assistant, turns, run_config=config))


def handoff(config):
    geographer = assistant.clone(name="Geographer", handoff_description="Knows capitals.")
    # So small a model would rather answer by itself.
    must_hand_off = ModelSettings(tool_choice="required", parallel_tool_calls=False)
    triage = Agent(name="Triage", handoffs=[geographer], model_settings=must_hand_off)
    return summary(Runner.run_sync(triage, CAPITAL, run_config=config))


def config_for(provider):
    # Unless told to, the SDK asks only OpenAI's own host for a chat stream's usage.
    settings = ModelSettings(include_usage=True, **LIMITS)
    return RunConfig(model=MODEL, model_provider=provider, model_settings=settings)


configs = {
    "responses": config_for(OpenAIProvider()),
    "chat": config_for(OpenAIProvider(use_responses=False)),
}
report(configs, tool, streamed_tool, structured, history, handoff)
