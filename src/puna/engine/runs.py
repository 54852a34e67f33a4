"""A run is one sequence's consecutive tokens in a step. This module writes a batch of them into the step descriptor."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.engine.multimodal import MultimodalInputs
from puna.engine.sampler import DraftSampler, Sampler
from puna.errors import RequestError
from puna.graph.step import NONE, OUTPUT, TOKEN, Step
from puna.models.trace import DECODER
from puna.state.kv_cache import Sequence
from puna.text.guide import Guide

# Packing records takes under half the time that NumPy takes to convert tuples. A text token's later fields are zero.
_pack_token = struct.Struct(f"=6i{TOKEN.itemsize - 24}x").pack
_pack_output = struct.Struct("=2iQ").pack


@dataclass
class Run:
    """The tokens from `start` to `end`, then a draft. Results are wanted for the indices in `outputs`."""

    sequence: Sequence
    tokens: list[int]
    start: int
    end: int
    outputs: range = range(0)
    draft: list[int] = field(default_factory=list)
    sampler: Sampler | DraftSampler | None = None
    program: str = DECODER  # the same for all the runs of a step
    shortcut: str | None = None  # a cheaper program with the same results, used if all the runs of the step name it
    in_source: bool = False  # whether it extends the sequence's source instead of its own tokens
    segments: list[int] | None = None
    guide: Guide | None = None
    placeholders: MultimodalInputs | None = None
    embeddings: NDArray[np.float32] | None = None  # in place of those of all its tokens
    checkpoints: list[int] = field(default_factory=list)  # the lengths within it that will go into the prefix cache
    scales: tuple[float, ...] = ()  # of the adapters
    position_shift: int = 0  # of its tokens' positions from their indices
    first_token: int = 0  # its first row among the step's tokens, once it is written
    first_output: int = 0  # its first row among the step's outputs, once it is written


class StepOutput(NamedTuple):
    """What a step gave. It is valid until the next step."""

    values: NDArray[np.float32]  # the program's result, such as logits, with a row for each output
    step: Step  # which holds the sampled tokens

    def rows(self, run: Run) -> NDArray[np.float32]:
        return self.values[run.first_output : run.first_output + len(run.outputs)]

    def sampled(self, row: int) -> tuple[int, float, float]:
        """The token, its log-probability and its surprise."""
        token, logprob, surprise = self.step.picks[row].item()
        if token == NONE:
            raise RequestError(
                "no token can be picked: either the options forbid all, or the model's weights are damaged"
            )
        return token, logprob, surprise

    def top_logprobs(self, row: int, count: int) -> dict[int, float]:
        pairs = zip(self.step.top_ids[row, :count].tolist(), self.step.top_logprobs[row, :count].tolist())
        return dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0])))


def write_runs(step: Step, runs: list[Run]) -> None:
    tokens: list[bytes] = []
    outputs: list[bytes] = []
    for r, run in enumerate(runs):
        sequence = run.sequence
        slots = sequence.state_slots
        sampler = run.sampler
        shift = run.position_shift
        first = run.first_token = len(tokens)
        run.first_output = len(outputs)
        tokens += [
            _pack_token(token, i, i + shift, run.segments[i] if run.segments else 0, r, slots.get(i + 1, NONE))
            for i, token in enumerate(run.tokens[run.start : run.end] + run.draft, run.start)
        ]
        outputs += [
            _pack_output(first + i - run.start, i + 1, sampler.random(i) if sampler else 0) for i in run.outputs
        ]
        step.runs[r] = first, len(tokens) - first, sequence.source_length, sequence.start_slot
        if run.scales:
            step.scales[first : len(tokens)] = run.scales
        for table, pages in zip(step.pages, sequence.pages):
            table[r, : len(pages)] = pages
        if sampler and run.outputs:
            sampler.write(step, r, run.tokens, run.draft)
            if run.guide:
                step.sampling[r]["masked"] = run.guide.write(step.masks[run.first_output :], run.draft)
        else:
            step.sampling[r]["sample"] = 0
    step.tokens[: len(tokens)] = np.frombuffer(b"".join(tokens), TOKEN)
    for run in runs:
        if run.placeholders:
            run.placeholders.write(step, run.first_token, run.start, run.end + len(run.draft))
        if run.embeddings is not None:
            rows = slice(run.first_token, run.first_token + len(run.embeddings))
            step.tokens["has_embeddings"][rows] = 1
            step.input_embeddings[rows] = run.embeddings
    step.outputs[: len(outputs)] = np.frombuffer(b"".join(outputs), OUTPUT)
    step.token_count[0] = len(tokens)
    step.run_count[0] = len(runs)
    step.output_count[0] = len(outputs)
