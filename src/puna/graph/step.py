"""The batch descriptor: everything that changes from one step to the next, in arrays that never move.

A step is a flat list of tokens. Consecutive tokens of one sequence form a run, so prefill, decode and the verification
of a draft differ only in run length.
"""

import math
from collections.abc import Iterator

import numpy as np

from puna.graph.layout import PAGE, Layout
from puna.options.generation import MAX_TOP, SamplingKeywords, neutral_values
from puna.options.table import rows

MAX_RUNS = 64
DRY_LONGEST = 64  # a longer repetition is penalized as one of this length
MIROSTAT_SAMPLE = 100  # the likeliest tokens, from which the first Mirostat estimates the distribution
NONE = -1


def _record(**fields: str) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


# `index` is the token's index in the sequence and the KV cache; `position` is used by RoPE and position embeddings.
# The recurrent state after the token is written to slot `save`, unless that is NONE.
# The other fields are zero for text. A token that `has_embeddings` has a row of the step's `input_embeddings`.
# `mrope_height` and `mrope_width` are its offsets from `position` on M-RoPE's other axes. It may belong to a span of
# indices whose tokens attend to each other in both directions.
TOKEN = _record(
    id="i4",
    index="i4",
    position="i4",
    segment="i4",
    run="i4",
    save="i4",
    has_embeddings="i4",
    mrope_height="i4",
    mrope_width="i4",
    span_start="i4",
    span_end="i4",
)
# The run's tokens start at row `first`. Its recurrent state is read from `slot`, or is zero if that is NONE.
RUN = _record(first="i4", length="i4", source_length="i4", slot="i4")
# The sampler knows the first `seen` tokens of its run's history, and `random` keys its random numbers.
OUTPUT = _record(token="i4", seen="i4", random="u8")
# Every sampling option that is a number or a switch reaches the kernel under its own name.
SAMPLING_OPTIONS = {
    name: "f4" if option.plain_type is float else "i4"
    for name, option in rows(SamplingKeywords).items()
    if option.plain_type in (float, int, bool)
}
# One for each run. Where `sample` is 0 its outputs are left alone. `reply_start` is where the prompt ended.
SAMPLING = _record(
    sample="i4",
    biases="i4",
    masked="i4",
    top_logprobs="i4",
    reply_start="i4",
    surprise_limit="f4",
    **SAMPLING_OPTIONS,
)
# `token` is NONE if nothing could be picked. `logprob` is the model's own; `surprise`, in bits, is among the kept.
PICK = _record(token="i4", logprob="f4", surprise="f4")


class Step:
    """The inputs and outputs of one forward pass.

    The arrays have the largest size, but untouched pages cost nothing.
    """

    def __init__(self, layout: Layout, capacity: int, context: int, vocabulary: int) -> None:
        self.capacity = capacity
        self.context = context
        self.token_count, self.run_count, self.output_count = (np.zeros(1, np.int64) for _ in range(3))
        self.tokens = np.zeros(capacity, TOKEN)
        self.runs = np.zeros(MAX_RUNS, RUN)
        self.outputs = np.zeros(capacity, OUTPUT)
        self.pages = [np.zeros((MAX_RUNS, math.ceil(context / PAGE)), np.int32) for _ in layout.caches]
        self.states = np.zeros((capacity, layout.state_width), np.float32)
        self.scales = np.zeros((capacity, layout.adapters), np.float32)
        self.input_embeddings = np.zeros((capacity, layout.input_embedding_width), np.float32)

        self.sampling = np.zeros(MAX_RUNS, SAMPLING)
        self.history = np.zeros((MAX_RUNS, context + 1), np.int32)
        self.bias_ids = np.zeros((MAX_RUNS, vocabulary), np.int32)
        self.bias_values = np.zeros((MAX_RUNS, vocabulary), np.float32)
        self.breakers = np.zeros((MAX_RUNS, vocabulary), np.uint8)  # tokens that end a repetition for DRY
        self.masks = np.zeros((capacity, math.ceil(vocabulary / 32)), np.uint32)  # a bit for each allowed token

        self.picks = np.zeros(capacity, PICK)
        self.top_ids = np.zeros((capacity, MAX_TOP), np.int32)  # in no order
        self.top_logprobs = np.zeros((capacity, MAX_TOP), np.float32)

    def sampler_inputs(self) -> Iterator[tuple[str, int, slice]]:
        """What sampling will read of the large arrays that have a row for each run: a name, a run, and some columns."""
        settings = self.sampling[: self.run_count[0]]
        outputs = self.outputs[: self.output_count[0]]
        sampled = settings["sample"] != 0
        penalized = np.any([settings[name] != neutral for name, neutral in neutral_values("penalty").items()], axis=0)
        for run in np.flatnonzero(sampled & (settings["biases"] > 0)).tolist():
            yield from ((name, run, slice(int(settings["biases"][run]))) for name in ("bias_ids", "bias_values"))
        for run in np.flatnonzero(sampled & penalized).tolist():
            seen = outputs["seen"][self.tokens["run"][outputs["token"]] == run]
            yield "history", run, slice(int(seen.max(initial=0)))
            if settings["dry_multiplier"][run]:
                yield "breakers", run, slice(None)
