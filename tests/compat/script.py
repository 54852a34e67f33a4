"""An ordinary llama-cpp-python script. Its arguments are the module to import, two models and constants."""

import importlib
import inspect
import json
import sys

library = importlib.import_module(sys.argv[1])
Llama = library.Llama
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]
SCHEMA = {
    "type": "object",
    "properties": {"sure": {"const": True}},
    "required": ["sure"],
    "additionalProperties": False,
}
FUNCTION = {"name": "answer", "description": "Give the answer.", "parameters": SCHEMA}
CALLING = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "answer"}},
}
METHODS = [
    "__call__",
    "create_completion",
    "create_chat_completion",
    "create_embedding",
    "embed",
    "from_pretrained",
    "tokenize",
    "detokenize",
]


def error_of(call):
    try:
        call()
    except ValueError as error:
        return str(error).split(";")[0]


def signature(method):
    parameters = inspect.signature(getattr(Llama, method)).parameters.values()
    return [[each.name, None if each.default is each.empty else each.default] for each in parameters]


def writing(path):
    llm = Llama(model_path=path, n_ctx=256, n_threads=1, n_batch=256, n_gpu_layers=0, logits_all=True, verbose=False)
    ids = llm.tokenize(b"The sky is blue.")
    greedy = {"temperature": 0, "max_tokens": 6}
    return {
        "tokens": [ids, llm.tokenize("é <|im_end|>".encode(), add_bos=False, special=True)],
        "detokenized": [llm.detokenize(part).hex() for part in (ids, ids[2:])],
        "facts": [llm.n_ctx(), llm.n_embd(), llm.n_vocab(), llm.token_bos(), llm.token_eos(), llm.model_path],
        "metadata": llm.metadata,
        "completion": llm("The sky is", **greedy),
        "from ids": llm.create_completion(ids, **greedy),
        "echo": llm("The sky is", echo=True, stop=["\n\n"], **greedy),
        "biased": llm("The sky is", temperature=0, logit_bias={ids[-1]: 100}),
        "logprobs": llm("The sky is", logprobs=2, temperature=0, max_tokens=1),
        "grammar": llm("The sky is", grammar=library.LlamaGrammar.from_string('root ::= "a"'), temperature=0),
        "completion stream": list(llm("The sky is", stream=True, **greedy)),
        "chat": llm.create_chat_completion(MESSAGES, **greedy),
        "chat logprobs": llm.create_chat_completion(
            MESSAGES, temperature=0, max_tokens=1, logprobs=True, top_logprobs=2
        ),
        "chat stream": list(llm.create_chat_completion(MESSAGES, stream=True, **greedy)),
        "json": llm.create_chat_completion(MESSAGES, response_format={"type": "json_object", "schema": SCHEMA}),
        "tool": llm.create_chat_completion(MESSAGES, **CALLING),
        "function": llm.create_chat_completion(MESSAGES, functions=[FUNCTION], function_call={"name": "answer"}),
        "tool stream": list(llm.create_chat_completion(MESSAGES, stream=True, **CALLING)),
        "overflow": error_of(lambda: llm([ids[-1]] * 300)),
        "absent": error_of(lambda: Llama("absent.gguf")),
    }


def embedding(path, **keywords):
    llm = Llama(path, embedding=True, n_threads=1, verbose=False, **keywords)
    return [llm.create_embedding(["The sky is blue."]), llm.embed("The sky", normalize=True, return_count=True)]


results = writing(sys.argv[2]) | {
    "embedding": embedding(sys.argv[3]),
    "embedding by tokens": embedding(sys.argv[2]),
    "embedding pooled": embedding(sys.argv[2], pooling_type=library.LLAMA_POOLING_TYPE_MEAN),
    "signatures": {method: signature(method) for method in METHODS},
    "constants": {name: getattr(library, name) for name in sys.argv[4:]},
    "keywords": dict(signature("__init__")[2:-1]),
}
print(json.dumps(results, default=float))
