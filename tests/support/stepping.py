"""A scheduler without its thread, so that a test decides what happens between any two steps."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from puna.api.adapters import AdapterSet, located, opened
from puna.api.images import find_projector
from puna.api.prompts import Prompts
from puna.api.replies import gather
from puna.engine.jobs import RequestHandle
from puna.engine.jobs.dispatch import make_jobs
from puna.engine.loading import load_scheduler
from puna.engine.messages import Generate
from puna.engine.prepared_model import prepare
from puna.engine.sampler import Tables
from puna.models.model_file import read_model
from puna.options.generation import parse_options
from puna.options.loading import Settings
from puna.text import Tokenizer


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(5, 100, count).tolist()


def bits(reply):
    """All that must not depend on how a reply was computed."""
    assert all(choice.logprobs for choice in reply.choices)
    return [(choice.text, choice.finish_reason, choice.logprobs) for choice in reply.choices]


class Call(NamedTuple):
    handle: RequestHandle
    events: list

    @property
    def reply(self):
        assert self.events[-1] is None, self.events[-1]
        return gather(self.events[:-1])


class Stepper:
    """With `room`, the cache holds that many times the whole context. `steps` lists the runs of each step so far."""

    def __init__(self, path, draft=None, room=None, speculate=False, projector=None, adapters=(), **settings):
        settings = Settings(speculate=speculate or bool(draft), **settings)
        file = read_model(path)
        seeing = projector and find_projector(file, [projector], None)
        adapters = located(adapters, path)
        files = list(map(opened, adapters))
        self.adapter_scales = AdapterSet(adapters, files).adapter_scales()
        prepared = prepare(file, draft and read_model(draft), settings, seeing, files)
        if room:
            prepared = replace(prepared, plan=replace(prepared.plan, cache_budget=int(room * prepared.plan.cache)))
        self.scheduler = load_scheduler(prepared)
        self.kv_cache = self.scheduler.kv_cache
        self.runner = self.scheduler.runner
        self.steps = []
        self.prompts = Prompts(prepared.models[0], Tokenizer(prepared.file.metadata), prepared.plan.context, None)
        write = self.runner.write
        self.runner.write = lambda runs: (self.steps.append(runs), write(runs))
        if speculator := self.scheduler._speculator:  # drafts must not depend on the clock
            speculator.cost.observe = lambda rows, seconds: None
            if speculator._drafter:
                speculator._drafter._cost.observe(1, 0.001)  # of a second, which the model's steps are taken to last
                speculator._drafter._cost.observe = speculator.cost.observe
                for head in getattr(speculator._drafter, "_later", []):
                    head._cost = speculator._drafter._cost

    @property
    def tokens_read(self):
        return sum(run.end - run.start for runs in self.steps for run in runs)

    @property
    def tokens_drafted(self):
        return sum(len(run.draft) for runs in self.steps for run in runs)

    def submit(self, prompt, images=None, salt="", group=None, **given):
        tokenizer = self.prompts.tokenizer
        events = []
        defaults = {"max_tokens": 12, "seed": 1, "logprobs": 3, "ignore_eos": True}
        options = parse_options(given, defaults, tokenizer.size)
        handle = RequestHandle(events.append, self.adapter_scales, salt, group)
        tables = Tables.of(options, tokenizer)
        request = Generate(self.prompts.completion(prompt, images), options, continues=True, tables=tables)
        self.scheduler.add(handle, make_jobs(request, handle, self.runner, tokenizer, []))
        return Call(handle, events)

    def add(self, make):
        """A request of another kind, whose one job `make` gives for a handle."""
        events = []
        handle = RequestHandle(events.append, self.adapter_scales)
        self.scheduler.add(handle, [make(handle)])
        return Call(handle, events)

    def draft(self, job, length):
        """So many tokens from the draft model or head."""
        drafter = self.scheduler._speculator._drafter
        drafts = drafter.draft([job], lambda drafts: [job] * (len(drafts[job]) < length))
        return [pick.token for pick in drafts[job]]

    def take_single_slices(self):
        """Give a task one slice a step, however little time that takes."""
        self.scheduler.tasks._seconds = 0
        self.scheduler.tasks.keep_pace = lambda seconds: None

    def step(self, count=1):
        for _ in range(count):
            self.scheduler.step()

    def finish(self):
        for _ in range(20_000):
            if self.scheduler.idle:
                return
            self.scheduler.step()
        raise AssertionError("the scheduler makes no progress")

    def generate(self, prompt, **options):
        call = self.submit(prompt, **options)
        self.finish()
        return call.reply


def assert_no_leak(kv_cache):
    """With nothing running, only cached prefixes may hold memory."""
    while kv_cache._evict():
        pass
    assert (kv_cache.used_bytes, kv_cache._live, kv_cache.tree._root.children) == (0, set(), {})
