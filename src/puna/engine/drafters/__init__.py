"""Drafts for speculative decoding from a model: a small one of its own, or a head that is trained for the main one."""

from puna.engine.drafters.assistant import AssistantDrafter
from puna.engine.drafters.base import Drafter
from puna.engine.drafters.block import BlockDrafter
from puna.engine.drafters.heads import HeadDrafter
from puna.engine.drafters.small_model import ModelDrafter
from puna.engine.runner import Runner


def drafter_for(main: Runner, first: Runner, *later: Runner) -> Drafter:
    if not main.model.heads:
        return ModelDrafter(first)
    if first.model.shares_cache:
        return AssistantDrafter(first)
    return BlockDrafter(first) if first.model.block else HeadDrafter(first, *later)
