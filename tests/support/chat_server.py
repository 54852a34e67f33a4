"""A scripted OpenAI-compatible server on loopback."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

HOLD = object()  # in a script: wait until the client leaves
DROP = object()  # in a script: end without a last event


class ChatServer:
    """A script lists a reply's parts: a string of content, a delta, a whole event with an error, or a pause."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.script = ["Hello", " there."]
        self.key = None
        self.status = 200
        self.usage = True
        self.requests = []
        self.open = 0
        self.most_open = 0

    def _refusal(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return JSONResponse({"error": {"message": "wrong key"}}, 401)
        return None

    async def chat(self, request):
        self.requests.append(await request.json())
        if self.status != 200:
            return JSONResponse({"error": {"message": "the queue is full"}}, self.status)
        return self._refusal(request) or StreamingResponse(self._events(), media_type="text/event-stream")

    async def _events(self):
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            yield _event({"choices": [{"delta": {"role": "assistant"}}]})
            for part in self.script:
                if part is DROP:
                    return
                if part is HOLD or isinstance(part, float):
                    await asyncio.sleep(60 if part is HOLD else part)
                    continue
                delta = {"content": part} if isinstance(part, str) else part
                event = _event(part if "error" in delta else {"choices": [{"delta": delta}]})
                yield event[:-9]  # an event need not arrive in one piece
                yield event[-9:]
            yield _event({"choices": [{"delta": {}, "finish_reason": "stop"}]})
            if self.usage:
                yield _event({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 42}})
        finally:
            self.open -= 1
        yield b"data: [DONE]\n\n"


def _event(value):
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode()


@contextmanager
def chat_server():
    mock = ChatServer()
    routes = [Route("/v1/chat/completions", mock.chat, methods=["POST"])]
    app = Starlette(routes=routes)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        mock.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield mock
        finally:
            server.should_exit = True
            thread.join()
