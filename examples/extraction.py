"""Turn a text into a Pydantic object. The model can write only JSON that fits the class."""

import argparse

from pydantic import BaseModel, Field

import puna


class Person(BaseModel):
    name: str = Field(max_length=60)
    age: int = Field(ge=0, le=130)
    city: str = Field(max_length=60)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", default="Ada Lovelace, who is 36 years old, lives in London.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct:q8_0")
args = parser.parse_args()

with puna.load(args.model) as model:
    # The model is not shown the schema, so the prompt says what is wanted.
    prompt = f"{args.text}\n\nGive this person's name, age and city as JSON."
    person = model.chat(prompt, schema=Person, temperature=0).parsed
print(repr(person))
