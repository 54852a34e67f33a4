"""The transport for a worker in the caller's own process. Requests, results and errors are passed as they are."""

import asyncio

from puna.rpc.client import RpcClient
from puna.rpc.protocol import WorkerMessage
from puna.rpc.worker import AsyncHandler, AsyncWorker


def connect(handler: AsyncHandler, loop: asyncio.AbstractEventLoop) -> RpcClient:
    """Calls run on `loop`. Tasks on that loop use the client's `stream`, and other threads its `iterate`."""

    def deliver(batch: list[WorkerMessage]) -> None:
        for message in batch:
            client.receive(message)

    client = RpcClient(AsyncWorker(handler, loop, deliver).receive)
    return client
