"""Files in OpenAI's batch format."""

import json


def chat(number, model="any", **more):
    body = {"model": model, "messages": [{"role": "user", "content": f"count to {number}"}], "max_tokens": 8}
    body |= {"seed": number, "ignore_eos": True} | more
    return {"custom_id": f"request-{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}


def write(path, lines):
    path.write_bytes(b"".join((x if isinstance(x, bytes) else json.dumps(x).encode()) + b"\n" for x in lines))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(path):
    """The reply to each request, which must occur once."""
    results = read(path)
    replies = {each["custom_id"]: each["response"]["body"]["choices"][0]["message"]["content"] for each in results}
    assert len(replies) == len(results)
    return replies


def expected(model, lines):
    """By the Python interface."""
    bodies = {line["custom_id"]: line["body"] for line in lines}
    return {
        name: model.chat(**{key: value for key, value in body.items() if key != "model"}).text
        for name, body in bodies.items()
    }
