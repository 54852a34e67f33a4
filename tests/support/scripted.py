"""A real model whose replies are written into its weights.

Its layers add nothing, so each token alone decides the next. Every piece of a reply is a token that leads to the next
piece. The template ends the prompt with the token that starts the reply whose keyword is in the user's last message.
"""

import gguf
import numpy as np

_WIDTH = 64
_PIECE_LENGTH = 1000
_END = "<|im_end|>"
# Like many published templates, it refuses empty turns and two in a row from one side.
_TEMPLATE = """
{%- for message in messages %}
    {%- if not message.content.strip() %}{{ raise_exception('a turn is empty') }}{% endif %}
    {%- if not loop.first and message.role == loop.previtem.role %}{{ raise_exception('roles repeat') }}{% endif %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
    {{- message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {%- set found = namespace(keyword='') %}
    {%- for keyword in KEYWORDS if keyword in messages[-1].content %}{% set found.keyword = keyword %}{% endfor %}
    {{- '<|im_start|>assistant\\n' + ('<|reply ' + found.keyword + '|>' if found.keyword else '') }}
{%- endif %}"""


def _spelled(text):
    """As a byte-level vocabulary writes it."""
    letters = gguf.vocab.bytes_to_unicode()
    return "".join(letters[byte] for byte in text.encode())


def _vocabulary(replies):
    """The tokens, the control tokens among them, and for some tokens the one that follows."""
    letters = gguf.vocab.bytes_to_unicode()
    controls = ["<|im_start|>", _END, *(f"<|reply {keyword}|>" for keyword in replies if keyword)]
    pieces = []
    following = {}
    for keyword, reply in replies.items():
        own = [_spelled(reply[at : at + _PIECE_LENGTH]) for at in range(0, len(reply), _PIECE_LENGTH)]
        start = f"<|reply {keyword}|>" if keyword else _spelled("\n")
        following |= dict(zip([start, *own], [*own, _END]))
        pieces += own
    tokens = [*(letters[byte] for byte in range(256)), "zq", *controls, *pieces]
    assert len(set(tokens)) == len(tokens) and len(following) < _WIDTH
    return tokens, controls, following


def _tensors(tokens, following):
    embeddings = np.zeros((len(tokens), _WIDTH), np.float32)
    output = np.zeros_like(embeddings)
    for axis, (token, successor) in enumerate(following.items()):
        embeddings[tokens.index(token), axis] = 1
        output[tokens.index(successor), axis] = 100
    norms = ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    tensors = {"token_embd": embeddings, "output": output} | dict.fromkeys(norms, np.ones(_WIDTH, np.float32))
    return tensors | {f"blk.0.{name}": np.zeros((_WIDTH, _WIDTH), np.float32) for name in matrices}


def write_scripted(path, replies, context=32768, embeds=False):
    """`replies` goes from a keyword to its reply, and the empty keyword has the usual one. Each byte is a token."""
    tokens, controls, following = _vocabulary(replies)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(context)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in controls else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(["z q"])
    writer.add_eos_token_id(tokens.index(_END))
    writer.add_chat_template(_TEMPLATE.replace("KEYWORDS", repr([keyword for keyword in replies if keyword])))
    if embeds:
        writer.add_pooling_type(gguf.PoolingType.MEAN)
    for name, values in _tensors(tokens, following).items():
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
