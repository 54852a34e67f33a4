"""How jobs use the prefix cache: what they take from it, what they put in it, and when one waits for another.

A checkpoint is a length at which a job puts its sequence in the prefix cache. Jobs that arrive together with the same
prompt, such as the choices of one request, would all miss the cache. So the first of them leads and prefills, and the
others wait until it reaches a checkpoint at the end of what they share.
"""

from puna.engine.jobs import Job
from puna.engine.runner import Runner
from puna.engine.runs import Run
from puna.state.kv_cache import KVCacheManager, shareable
from puna.state.prefix_tree import shared_length

_WORTH_WAITING = 16  # shared tokens for which a job waits for another request


def match_or_wait(job: Job, running: list[Job], runner: Runner) -> bool:
    """Give a job its sequence, with the longest cached prefix. False if it should wait for a longer one."""
    if job.follows and job.follows[0] in running and job.follows[0].progress < job.follows[1]:
        return False
    job.match_prefix(runner)
    job.follows = _leader(job, running, runner.kv_cache) if job.uses_cache else None
    if job.follows:
        runner.kv_cache.release(job.sequence)
    return not job.follows


def _leader(job: Job, running: list[Job], kv_cache: KVCacheManager) -> tuple[Job, int] | None:
    """A running job that is about to prefill much of this one's prompt, and its progress once it has."""
    for other in running:
        if other.uses_cache and other.scope == job.scope and (other.uncomputed > 1 or not other.progress):
            end = shareable(shared_length(job.key, other.key), other.ends.__contains__)
            reused = min(end, job.reusable)
            least = 1 if other.handle is job.handle else _WORTH_WAITING
            if len(job.source) + reused > max(other.progress, job.progress + least - 1):
                length = end if kv_cache.layout.cuts_anywhere else reused
                other.checkpoints.add(length)
                if other.handle.group != job.handle.group:
                    other.awaited.add(length)
                return other, len(job.source) + length
    return None


def checkpoints_in(run: Run, job: Job, kv_cache: KVCacheManager) -> list[int]:
    """Where a sequence can be cut at any token, the end of each prefill chunk serves for all the checkpoints in it."""
    if not job.uses_cache:
        return []
    checkpoints = sorted([checkpoint for checkpoint in job.checkpoints if run.start < checkpoint <= run.end])
    if (checkpoints or run.end - run.start > 1) and kv_cache.layout.cuts_anywhere:
        return [run.end]
    return checkpoints


def cache_prefix(job: Job, length: int, kv_cache: KVCacheManager) -> None:
    """Others may not match up to where a chunk happens to end, unless the sequence cannot be cut anywhere else."""
    is_end = length >= job.prompt_length or not kv_cache.layout.cuts_anywhere
    kv_cache.cache_prefix(job.sequence, job.scope, job.keys(length), job.ends | {length} if is_end else job.ends)
