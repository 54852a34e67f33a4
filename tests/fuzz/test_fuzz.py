"""A short run of the fuzzer, on a few models."""

import pytest
from support.sweeps import sweep

from fuzz import campaign, seeds
from fuzz.worker import TARGETS

_CASES = 20
_FEWER = dict.fromkeys(["sizes", "drafting_head", "chat_template"], 2)
_FEWER |= dict.fromkeys(["workshop", "projector", "adapter", "picture", "tools", "reply", "imatrix"], 6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    seeds.make(folder, ["llama", "t5encoder", "bert-reranker"], ["smolvlm"])
    return folder


@pytest.mark.parametrize("name", sweep([name for name in TARGETS if name != "growth"], quick=["model", "sizes"]))
def test_every_input_gives_a_result_or_a_refusal(name, folder):
    count = _FEWER.get(name, _CASES)
    for first in range(0, 100, count):
        tally = campaign.run(name, folder, 0, range(first, first + count))
        assert not tally.faults, "\n".join(tally.faults.values())
        if tally.refusals.total() < tally.cases:
            return
    pytest.fail(f"every input was refused, so little was tested: {tally.refusals}")
