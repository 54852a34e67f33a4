"""What every client library is asked to do, and the models that do it."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from puna import store

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct:q8_0"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CALLER = "caller"
THINKER = "thinker"

QUESTION = "What is the capital of France?"
WEATHER = "What is the weather in Paris?"
FORECAST = "Sunny, 23 degrees"
ORDER = "I pay 12 euros by card."
TEXTS = ["Cats purr when they are content.", "Zürich liegt am See. 東京", "Paris is the capital of France."]


class Card(BaseModel):
    kind: Literal["card"]


class Cash(BaseModel):
    kind: Literal["cash"]


class Payment(BaseModel):
    """A payment."""

    euros: int = Field(ge=0, le=99, description="The amount")
    method: Annotated[Card | Cash, Field(discriminator="kind")]


def _lesson(city, forecast):
    call = f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    return f'''
MESSAGE user What is the weather in {city}?
MESSAGE assistant """{call}"""
MESSAGE user """<tool_response>\n{forecast}\n</tool_response>"""
MESSAGE assistant {forecast}.
'''


_GREEDY = f"FROM {CHAT}\nPARAMETER top_k 1\n"  # whatever temperature a client sends
_MODELFILES = {
    # Ollama's API cannot force a call, and so small a model makes one only when it has been shown how.
    CALLER: _GREEDY
    + "PARAMETER num_predict 60"
    + _lesson("Oslo", "Snow, 2 degrees")
    + _lesson("Rome", "Rain, 9 degrees"),
    # Its template opens the reasoning, which the model never closes.
    THINKER: _GREEDY
    + '''PARAMETER num_predict 5
TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
<think>"""
''',
}


def create(name):
    store.resolve(CHAT)  # which needs no network if the checkpoint is cached
    store.create_from_modelfile(name, _MODELFILES[name], Path())
