"""What the Python scripts ask of the model, and how they report to the tests."""

import json
import os
import traceback

from pydantic import BaseModel

MODEL = os.environ["MODEL"]
LIMITS = {"temperature": 0, "max_tokens": 64}

CAPITAL = "What is the capital of France?"
WEATHER = "What is the weather in Paris?"
PERSON = "Ada is 36 years old. Give her name and age as JSON."
INTRODUCTION = "My name is Ada. Just say hello."
RECALL = "What is my name?"


class Person(BaseModel):
    name: str
    age: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees in {city}."


def attempt(job, client):
    try:
        return {"result": job(client)}
    except Exception:
        return {"error": traceback.format_exc()}


def report(clients, *jobs):
    """Does each job with each client, and prints the outcomes as one line of JSON."""
    outcomes = {
        api: {job.__name__: attempt(job, client) for job in jobs} for api, client in clients.items()
    }
    print(json.dumps(outcomes))
