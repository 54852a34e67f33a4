"""A whole job: read, skip what is done, answer and write."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from puna import store
from puna.batch.requests import Request, Requests
from puna.batch.results import Result, refusal, resuming
from puna.batch.runner import BatchRunner
from puna.files import check_output
from puna.server.messages import Json
from puna.store import StoredModel


class Tally(NamedTuple):
    results: int
    errors: int
    earlier: int  # that the output already had


def run(source: Path, target: Path, model: str | None, settings: Json, progress: Callable[[int, int], None]) -> Tally:
    """`settings` are keywords of `puna.load`. `progress` is given the number of results, and of requests."""
    requests = Requests(source, model)
    check_output(target, [source])
    problems = {request.id: request.problem for request in requests}
    ids = problems.keys()
    with resuming(target, ids, {id for id in ids if not problems[id]}) as results:
        earlier = len(results.failed)
        for request in requests:
            if request.problem:
                results.add(refusal(request))
        if requests.model and len(results.failed) < len(ids):
            waiting = (request for request in requests if request.id not in results.failed)
            with closing(_answers(store.as_stored(requests.model), settings, waiting)) as answers:
                for result in answers:
                    results.add(result)
                    progress(len(results.failed), len(ids))
    return Tally(len(results.failed), sum(results.failed.values()), earlier)


def _answers(model: StoredModel, settings: Json, requests: Iterable[Request]) -> Generator[Result, None, None]:
    """A model in stages is already spread over its machines, and is fed from here."""
    if "cluster" in settings and settings.get("stages", 1) == 1:
        from puna.cluster.ray_init import join

        join(settings["cluster"])
        from puna.batch.ray_data import answers

        yield from answers(model, settings, requests)
    else:
        with closing(BatchRunner(model, settings)) as runner:
            yield from runner.answers(requests)
