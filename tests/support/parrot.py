"""A scripted model, as a Hugging Face folder. It says one text, which is a single token, and then ends its turn."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH = 32
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)

_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_PIECES = [chr(code) for code in [*_SHOWN, *range(256, 512 - len(_SHOWN))]] + ["ab"]
_END = len(_PIECES) + 1


def write_parrot(folder, says="Hello there.", template=CHATML, weights="model.safetensors", context=4096, cues=None):
    """`cues` maps control tokens to the text that the model says instead when its prompt ends with one of them."""
    cues = cues or {}
    controls = ["<|im_start|>", "<|im_end|>", *cues]
    added = [*controls, says, *cues.values()]
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(_PIECES) + len(added),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "eos_token_id": _END,
    }
    files = {
        "tokenizer.json": _tokenizer(added, controls),
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": template},
        "config.json": config,
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    save_file(_tensors(config["vocab_size"], len(cues)), folder / weights)
    return folder


def _tokenizer(added, controls):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokens = [
        {"id": len(_PIECES) + i, "content": text, "special": text in controls, **flags} for i, text in enumerate(added)
    ]
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(_PIECES)}, "merges": ["a b"]}
    return {"added_tokens": tokens, "pre_tokenizer": level, "decoder": level, "model": model}


def _tensors(vocabulary, cues):
    """Its layer adds nothing, so each token is embedded as one column, which the head maps to the next token."""
    first_text = _END + 1 + cues
    columns = np.zeros(vocabulary, int)
    columns[first_text:] = 1
    columns[_END + 1 : first_text] = 2 + np.arange(cues)
    head = np.zeros((vocabulary, WIDTH), np.float32)
    head[[first_text, _END, *range(first_text + 1, vocabulary)], range(2 + cues)] = 9
    tensors = {"model.embed_tokens": 9 * np.eye(WIDTH, dtype=np.float32)[columns], "lm_head": head}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}"] = np.ones(WIDTH, np.float32)
    for name in (*(f"self_attn.{letter}" for letter in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        tensors[f"model.layers.0.{name}_proj"] = np.zeros((WIDTH, WIDTH), np.float32)
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}
