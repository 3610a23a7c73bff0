"""LangChain's chat models, on all three protocols."""

import operator
from functools import reduce

from errands import CAPITAL, LIMITS, MODEL, PERSON, WEATHER, Person, get_weather, report
from langchain.agents import create_agent
from langchain.messages import HumanMessage
from langchain.tools import tool as as_tool
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

weather_tool = as_tool(get_weather)


def invoke(model):
    reply = model.invoke(CAPITAL)
    return {"text": reply.text, "usage": reply.usage_metadata}


def stream(model):
    chunks = list(model.stream(CAPITAL))
    usage = reduce(operator.add, chunks).usage_metadata
    return {"pieces": [chunk.text for chunk in chunks if chunk.text], "usage": usage}


def tool(model):
    model, question = model.bind_tools([weather_tool]), HumanMessage(WEATHER)
    request = reduce(operator.add, model.stream([question]))
    answers = [weather_tool.invoke(call) for call in request.tool_calls]
    return {
        "calls": [[call["name"], call["args"]] for call in request.tool_calls],
        "text": model.invoke([question, request, *answers]).text,
    }


def agent(model):
    state = create_agent(model, [weather_tool]).invoke({"messages": [HumanMessage(WEATHER)]})
    return {"turns": [m.type for m in state["messages"]], "text": state["messages"][-1].text}


def structured(model):
    return model.with_structured_output(Person).invoke(PERSON).model_dump()


models = {
    "chat": ChatOpenAI(model=MODEL, stream_usage=True, **LIMITS),
    "responses": ChatOpenAI(model=MODEL, use_responses_api=True, **LIMITS),
    "messages": ChatAnthropic(model=MODEL, **LIMITS),
}
report(models, invoke, stream, tool, agent, structured)
