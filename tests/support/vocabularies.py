"""Small tokenizers of each real kind, trained on the spot and saved as transformers saves them."""

import io
import string

import sentencepiece
import tokenizers
import transformers

SIZE = 512  # Rows of a tiny model's embedding table. Every vocabulary is a little shorter, as real ones are.

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and the dog does not mind.",
    "Why is the sky blue? Because air scatters short waves of light more than long ones.",
    "Once upon a time there was a small model that ran on a small machine in the mountains.",
    "A user asks a question, the system listens, and the assistant writes an answer.",
    "def add(first, second): return first + second  # 0123456789",
    "Grüße aus Köln, où l'été est très doux.",
    "High grassland lies between the tree line and the snow, where herds graze through winter.",
    string.ascii_letters + string.punctuation,
]


def byte_level(folder, corpus=CORPUS):
    """GPT-2's kind."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZE - 12,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(corpus, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def answering(folder):
    """With a token each for the words by which a language model reranks."""
    return byte_level(folder, CORPUS + ["yes", "no"] * 20)


def llama(folder):
    """SentencePiece BPE that puts a space before the text."""
    _train_bpe(folder)
    return _for_chat(transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, legacy=True))


def gemma(folder):
    """SentencePiece BPE that adds no space."""
    pieces = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    _train_bpe(folder, add_dummy_prefix=False, control_symbols=["<mask>"], **pieces)
    return _for_chat(transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True))


def unigram(folder):
    """T5's kind, with its table of character replacements."""
    _train(folder / "spiece.model", vocab_size=200, hard_vocab_limit=False, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    return transformers.T5Tokenizer.from_pretrained(folder, extra_ids=4)


def roberta(folder):
    """XLM-RoBERTa's kind, which puts its own control tokens before SentencePiece's."""
    _train(folder / "sentencepiece.bpe.model", vocab_size=200, hard_vocab_limit=False)
    return transformers.XLMRobertaTokenizer.from_pretrained(folder)


def wordpiece(folder):
    """BERT's kind."""
    characters = string.ascii_lowercase + string.digits
    words = sorted({word for word in " ".join(CORPUS).lower().split() if word.isascii() and word.isalpha()})
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *string.punctuation, *words]
    pieces += [f"##{ending}" for ending in (*characters, "ing", "ed", "er")]
    return transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(dict.fromkeys(pieces))})


def _for_chat(tokenizer):
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def _train_bpe(folder, **options):
    as_written = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    _train(
        folder / "tokenizer.model", model_type="bpe", vocab_size=SIZE - 12, byte_fallback=True, **as_written, **options
    )


def _train(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        character_coverage=1,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    path.write_bytes(model.getvalue())
