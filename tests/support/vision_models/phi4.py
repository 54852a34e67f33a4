"""transformers lacks the class, so the oracle is put together from its Phi-3 and its SigLIP 2, as the class is."""

import json

import safetensors.torch
import torch
import transformers

from support import tiny
from support.variants import LLAMA
from support.vision_models import TOWER, VisionVariant, expanded, template, text_config

_PATCH = TOWER["patch_size"]
_FEWEST = 16
_MOST = 80


class _Phi4(transformers.Phi3ForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        tower = transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**config.vision_config))
        self.model.vision_tower = torch.nn.ModuleDict({"vision_tower": torch.nn.ModuleDict({"vision_model": tower})})
        first, second = (torch.nn.Linear(n, config.hidden_size) for n in (tower.config.hidden_size, config.hidden_size))
        self.model.mm_projector = torch.nn.Sequential(first, torch.nn.GELU(), second)

    def forward(self, input_ids, views):
        x = self.model.embed_tokens(input_ids)
        tower = self.model.vision_tower.vision_tower.vision_model
        states = [tower(**view, output_hidden_states=True).hidden_states[-2][0] for view in views]
        rows = [states[: view["pixel_attention_mask"].sum()] for states, view in zip(states, views)]
        x[input_ids == self.config.image_token_id] = self.model.mm_projector(torch.cat(rows))
        return super().forward(inputs_embeds=x)


def _config(tokenizer):
    return text_config(LLAMA) | {
        "model_type": "phi3",
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "min_num_patches": _FEWEST,
        "vision_config": TOWER | {"num_hidden_layers": 3, "num_patches": 64},
    }


def _save(variant, settings, folder):
    model = tiny.randomized(variant, _Phi4(transformers.Phi3Config(**settings)))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings | {"architectures": [variant.model_class]}))
    return model


def _inputs(tokenizer, image_processor, text, images):
    """Its processor is SigLIP 2's, allowed as many patches as the image has, within bounds."""
    allowed = [min(max(_FEWEST, (image.width // _PATCH) * (image.height // _PATCH)), _MOST) for image in images]
    views = [image_processor(image, max_num_patches=n, return_tensors="pt") for image, n in zip(images, allowed)]
    spelt = ["<image>" * int(view["pixel_attention_mask"].sum()) for view in views]
    return {"input_ids": expanded(tokenizer, text, "<image>", spelt), "views": views}


VARIANTS = {
    "phi4": VisionVariant(
        "Phi4ForCausalLMV",
        ["<image>"],
        "<image>",
        _config,
        lambda: transformers.Siglip2ImageProcessorPil(patch_size=_PATCH, max_num_patches=_MOST),
        _inputs,
        template("<image>"),
        sizes=((70, 45), (23, 33)),
        plain_size=(40, 24),
        save=_save,
    )
}
