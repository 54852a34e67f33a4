"""The Ray actor that holds one copy of a model, whole or through stages. Prompts reach it as tokens."""

from functools import partial

from ray.exceptions import RayError

from puna.cluster.nodes import Placement
from puna.cluster.pipeline import PipelineExecutor
from puna.cluster.stage_split import Preparing, check_context
from puna.engine.engine import Engine
from puna.engine.loading import load_scheduler, start
from puna.engine.messages import Event, Request
from puna.results import Piece
from puna.rpc.protocol import Cancel, End, WorkerMessage
from puna.rpc.ray_actor import ActorWorker
from puna.rpc.worker import OpenCall
from puna.text import Tokenizer


class Replica(ActorWorker):
    """Each call is one request for its engine."""

    _engine: Engine  # once loaded

    def __init__(self) -> None:
        super().__init__(self._submit)
        self._pipeline: PipelineExecutor | None = None

    def load(self, preparing: Preparing, placements: list[Placement]) -> None:
        memory = sum(placement.memory for placement in placements)
        preparing = partial(preparing, threads=placements[0].threads, memory=memory)
        prepared = preparing()
        if len(placements) > 1:
            self._pipeline = PipelineExecutor(preparing, placements)
            scheduler = self._pipeline.make_scheduler(prepared.settings.speculate)
        else:
            check_context(prepared.plan)
            scheduler = load_scheduler(prepared)
        self._engine = start(prepared, scheduler, Tokenizer(prepared.file.metadata))

    def poll(self, cancellations: list[Cancel]) -> list[WorkerMessage]:
        """Raises Ray's error if a pipeline stage has been lost, so that the whole replica is replaced."""
        batch = super().poll(cancellations)
        for message in batch:
            if isinstance(message, End) and isinstance(message.error, RayError):
                raise message.error
        if self._pipeline and not batch and not self._worker.has_calls:
            self._pipeline.check()
        return batch

    def _submit(self, request: Request, call: OpenCall) -> None:
        handle = self._engine.submit(request, partial(self._emit, call))
        call.on_cancel = partial(setattr, handle, "cancelled", True)

    def _emit(self, call: OpenCall, event: Event) -> None:
        """Only the pieces that follow a choice's first wait for their batch to fill."""
        if event is None or isinstance(event, Exception):
            call.end(event)
        else:
            call.send(event)
        if not isinstance(event, Piece) or event.prompt:
            self.flush()
