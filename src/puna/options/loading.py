"""The table of load settings."""

import os
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict, get_args

from msgspec import Meta

from puna.errors import RequestError
from puna.options.table import Option, struct_of
from puna.validation import Positive

if TYPE_CHECKING:
    from puna.api.adapters import Adapters

Name = str | os.PathLike[str]
Device = Literal["auto", "cpu", "cuda", "webgpu", "reference"]
KVType = Literal["f16", "q8_0", "q4_0"]
KV_TYPES: tuple[KVType, ...] = get_args(KVType)  # The most precise is first, and is the default.


# fmt: off
class MemoryKeywords(TypedDict, total=False):
    """The engine's settings that bear on the memory plan."""

    context: Annotated[Positive | None, Option(
        "The most tokens of a prompt and its reply. It cannot be more than the default.",
        unset="what the model was trained on", apis="ollama=num_ctx",
    )]
    memory: Annotated[Positive | None, Option(
        "The most memory to use, in bytes.",
        unset="what is available",
    )]
    device: Annotated[Device | None, Option(
        'Where the model runs. "webgpu" and "cuda" need the extras of those names, and "reference" is slow NumPy.',
        default="auto", apis="ollama=num_gpu",
    )]
    gpu_memory: Annotated[Positive | None, Option(
        "The most memory to use on each GPU, in bytes.",
        unset="what is free",
    )]
    kv_type: Annotated[KVType | None, Option(
        "The format of the KV cache. Quantized ones take less memory, and need heads a multiple of 32 wide.",
        default=KV_TYPES[0],
    )]
    image_tokens: Annotated[Positive | None, Option(
        "The most tokens that one image takes.",
        unset="the model's",
    )]


class EngineSettingKeywords(MemoryKeywords, total=False):
    threads: Annotated[Annotated[int, Meta(ge=1, le=1024)] | None, Option(
        "How many threads compute on the CPU.",
        unset="usable physical cores", apis="ollama=num_thread",
    )]
    speculate: Annotated[bool | None, Option(
        "Use speculative decoding, which is faster and changes no reply.",
        default=True, apis="ollama=draft_num_predict",
    )]


class FitKeywords(MemoryKeywords, total=False):
    """The keywords of `puna.fit`."""

    draft: Annotated[Name | None, Option(
        "A small model with the same vocabulary, or a draft trained for this one, for speculative decoding.",
        opaque=True,
    )]
    adapters: Annotated["Adapters", Option(
        "LoRA adapters and control vectors.",
        opaque=True,
    )]
    projector: Annotated[Name | None, Option(
        "The mmproj file of the image encoder.",
        opaque=True, unset="found beside the model",
    )]


class ClusterKeywords(TypedDict, total=False):
    cluster: Annotated[str | None, Option(
        'Run on Ray: the head\'s HOST:PORT, "auto" or "local".',
    )]
    replicas: Annotated[Positive | None, Option(
        "Copies of the model on the cluster.",
        unset="one for each node, or 1 with `stages`",
    )]
    stages: Annotated[Positive | None, Option(
        "Split each copy by layers over this many nodes.",
        unset="1",
    )]


class LoadKeywords(EngineSettingKeywords, FitKeywords, ClusterKeywords, total=False):
    """The keywords of `puna.load`."""

    chat_template: Annotated[Name | None, Option(
        'A template to use instead of the model\'s: a name such as "chatml", a path, or Jinja source.',
        opaque=True, unset="the model's",
    )]
# fmt: on


class Settings(struct_of(EngineSettingKeywords), frozen=True):  # type: ignore[misc, call-arg]
    """The checked settings of one engine, with the defaults filled in."""

    @property
    def wanted_device(self) -> str:
        """`device`, or for "auto" what the environment names."""
        if self.device != "auto":
            return self.device
        allowed = [name for name in get_args(Device) if name != "reference"]
        if (device := os.environ.get("PUNA_DEVICE", "").lower() or "auto") not in allowed:
            raise RequestError(f"PUNA_DEVICE is {device!r}; set it to {', '.join(allowed[:-1])} or {allowed[-1]}")
        return device
