"""Tracing, checking and planning a model, before any of it is in memory."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from puna.backends import devices
from puna.engine.file_watch import FileWatch
from puna.engine.memory_plan import Plan, plan_memory
from puna.errors import DeviceError, RequestError, ResourceError, UnsupportedError
from puna.gguf import Metadata, ModelFile, fetch
from puna.gguf.adapters import AdapterFile
from puna.models.trace import ENCODER, TracedModel, check_same_vocabulary, is_head_file, trace
from puna.nn import Config, Task
from puna.nn.vision import VisionEncoder
from puna.nn.weights import TensorBinder
from puna.options.loading import Settings
from puna.system import available_memory

if TYPE_CHECKING:
    from puna.engine.placement import GpuPlacement

log = logging.getLogger("puna")

_HASHED_BYTES = 1 << 20
_LAYER_KEYS = ("block_count", "nextn_predict_layers", "feed_forward_length", "attention.head_count_kv")


class Projector(NamedTuple):
    file: ModelFile
    vision: VisionEncoder


@dataclass(frozen=True)
class PreparedModel:
    """A model and its draft model or drafting head, if any, checked and planned but not yet in memory."""

    file: ModelFile
    models: list[TracedModel]
    settings: Settings
    plan: Plan
    watch: FileWatch
    projector: Projector | None = None
    placement: "GpuPlacement | None" = None
    adapters: Sequence[AdapterFile] = ()
    unjoined: ModelFile | None = None  # the model's own file, if `file` also has the MTP heads of a draft's

    @property
    def paths(self) -> list[Path]:
        return [*self.file.paths, *(adapter.path for adapter in self.adapters)]

    def fingerprint(self, with_draft: bool = False) -> str:
        """Covers every weight, since a fine-tuned model can differ from its base in nothing else.

        A draft changes no state, so its heads count only `with_draft`, as they did in states of version 1.
        """
        self.watch.check()
        digest = hashlib.sha256()
        files = {self.models[0].config.key(""): self.file if with_draft else self.unjoined or self.file}
        if "rope_factors_long.weight" in self.file.tensors:
            digest.update(bytes([self.models[0].config.stretched]))
        if self.projector:
            digest.update(f"{self.settings.image_tokens} tokens an image".encode())
            files["clip."] = self.projector.file
        buffer = np.empty(_HASHED_BYTES, np.uint8)
        for prefix, file in files.items():
            digest.update(repr(sorted((k, str(v)) for k, v in file.metadata.items() if k.startswith(prefix))).encode())
            for name, tensor in sorted(file.tensors.items()):
                digest.update(f"{name} {tensor.format}".encode())
                for start in range(0, tensor.data.size, len(buffer)):
                    digest.update(fetch(tensor.data[start : start + len(buffer)], buffer).data)
                tensor.drop_pages()
        self.watch.check()
        return digest.hexdigest()


def prepare(
    file: ModelFile,
    draft: ModelFile | None,
    settings: Settings,
    projector: Projector | None = None,
    adapters: Sequence[AdapterFile] = (),
) -> PreparedModel:
    watch = FileWatch(path for each in (file, draft, projector and projector.file) if each for path in each.paths)
    if draft and not settings.speculate:
        raise RequestError("a draft model has no use with speculation off; leave out one or the other")
    unjoined = file
    head_file = draft if draft and is_head_file(draft) else None
    if head_file:
        draft = None
    elif draft and _is_only_heads(draft):
        file = _joined(file, draft)
        draft = None
    vision = projector.vision if projector else None

    def traced(context: int | None) -> list[TracedModel]:
        with_head = settings.speculate and not draft
        source = TensorBinder(file.tensors)
        main = trace(file.metadata, source, settings.kv_type, with_head, vision, context, adapters, head_file)
        if draft:
            return [main, trace(draft.metadata, TensorBinder(draft.tensors), settings.kv_type, context=context)]
        return [main, *main.heads]

    models = traced(settings.context)
    if models[0].diffusion and settings.kv_type != "f16":
        raise RequestError("kv_type has no use with a diffusion model, which keeps no cache; leave it out")
    if draft or head_file:
        _check_draft(models)
    plan, placement = _plan(models, settings)
    if placement and models[-1].shares_cache:
        raise UnsupportedError("a draft that reads the model's KV cache runs only on the CPU; leave it out")
    if plan.context <= models[0].config.original_context < plan.wanted_context:  # LongRoPE depends on which side it is
        models = traced(plan.context)
        if placement:
            again, placement = _plan(models, msgspec.structs.replace(settings, context=plan.context))
            plan = replace(again, wanted_context=plan.wanted_context)
    return PreparedModel(
        file, models, settings, plan, watch, projector, placement, adapters, None if file is unjoined else unjoined
    )


def _plan(models: list[TracedModel], settings: Settings) -> tuple[Plan, "GpuPlacement | None"]:
    """A GPU that is asked for by name must work. Otherwise the CPU stands in, and the reason is given."""
    device = settings.wanted_device
    available = settings.memory or available_memory()
    named = device in devices.DRIVERS
    if named or (device == "auto" and devices.installed(devices.AUTOMATIC)):
        from puna.engine.placement import place

        try:
            found = devices.usable(device if named else devices.AUTOMATIC, named)
            return place(models, settings.context, available, found, settings.gpu_memory)
        except (DeviceError, ResourceError) as error:
            if named:
                raise
            log.warning("running on the CPU: %s", error)
    elif settings.gpu_memory:
        raise RequestError("gpu_memory has no use without a GPU; leave it out, or name the device 'webgpu' or 'cuda'")
    return plan_memory(models, settings.context, available), None


def _is_only_heads(file: ModelFile) -> bool:
    """llama.cpp's converter can put drafting heads in a file of their own."""
    return "blk.0.attn_norm.weight" not in file.tensors and any(".nextn." in name for name in file.tensors)


def _joined(file: ModelFile, heads: ModelFile) -> ModelFile:
    own, theirs = (Config(each.metadata, each.metadata.text("general.architecture")) for each in (file, heads))
    if (own.architecture, own.width, own.depth) != (theirs.architecture, theirs.width, theirs.depth):
        raise RequestError("the draft file holds the drafting head of another model; give the one made with this model")
    counts = {key: heads.metadata[key] for key in map(own.key, _LAYER_KEYS) if key in heads.metadata}
    layers = {name: tensor for name, tensor in heads.tensors.items() if name.startswith("blk.")}
    return replace(file, metadata=Metadata({**file.metadata, **counts}), tensors=file.tensors | layers)


def _check_draft(models: list[TracedModel]) -> None:
    if any(model.task is not Task.GENERATE or ENCODER in model.programs for model in models):
        raise UnsupportedError("a model and its draft model must both be decoders that write from left to right")
    check_same_vocabulary(*(model.config.metadata for model in models))
