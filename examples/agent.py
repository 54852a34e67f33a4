"""Let a model call Python functions until it can answer."""

import argparse

import puna

FORECASTS = {"oslo": "Snow, 2 degrees", "paris": "Sunny, 23 degrees", "rome": "Rain, 9 degrees"}
MAX_TURNS = 5


def weather(city: str) -> str:
    """The weather in a city."""
    return FORECASTS.get(city.lower(), f"There is no forecast for {city}.")


def fahrenheit(celsius: float) -> float:
    """Convert a temperature from Celsius to Fahrenheit."""
    return celsius * 9 / 5 + 32


def answer(model: puna.Model, question: str) -> str:
    # The model is shown each function's name, docstring and signature, and its calls always fit the signature.
    tools = {tool.__name__: tool for tool in (weather, fahrenheit)}
    messages = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        reply = model.chat(messages, tools=list(tools.values()), temperature=0, max_tokens=300)
        if not reply.tool_calls:
            return reply.text
        messages.append(reply.message)
        for call in reply.tool_calls:
            result = tools[call.name](**call.arguments)
            print(f"Called {call.name} with {call.arguments}: {result}")
            messages.append(call.message(result))
    raise SystemExit(f"The model gave no answer in {MAX_TURNS} turns.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="What is the weather in Paris?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct:q8_0")
args = parser.parse_args()

with puna.load(args.model) as model:
    print("Answer:", answer(model, args.question))
