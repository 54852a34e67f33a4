"""Models with an encoder, and others that embed or rank."""

from support import vocabularies
from support.variants import LLAMA, LONG, Variant
from support.variants.dense import GEMMA3, QWEN3

_T5 = Variant(
    "T5ForConditionalGeneration",
    vocabularies.unigram,
    {"d_model": 64, "d_kv": 32, "d_ff": 96, "num_heads": 4, "num_layers": 2, "decoder_start_token_id": 0},
    wide={"d_model": 256, "d_kv": 64, "d_ff": 512},
    long={"n_positions": LONG},
)
_BERT = Variant(
    "BertModel",
    vocabularies.wordpiece,
    {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
    },
    output="mean",
    wide=LLAMA.wide,
    long={"max_position_embeddings": LONG},
    idle=r"attn_k\.bias",  # without rope it shifts all scores alike
)
_ROBERTA = _BERT.but(model_class="XLMRobertaModel", vocabulary=vocabularies.roberta, type_vocab_size=1, output="cls")

VARIANTS = {
    "t5": _T5.but(
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        num_layers=3,
        num_decoder_layers=2,
        tests="engine",
        real="google/flan-t5-small",
    ),
    "t5-tied": _T5.but(oracle="transformers", departure="llama.cpp leaves out the scale of a tied head."),
    "t5-deep-decoder": _T5.but(
        tie_word_embeddings=False,
        num_decoder_layers=3,
        oracle="transformers",
        departure="llama.cpp cannot load a decoder deeper than its encoder.",
    ),
    "t5encoder": _T5.but(model_class="T5EncoderModel", output="states", tests="engine"),
    "bert": _BERT.but(real="sentence-transformers/all-MiniLM-L6-v2"),
    "bert-cls": _BERT.but(output="cls"),
    "bert-last": _BERT.but(output="lasttoken"),
    "bert-unpooled": _BERT.but(output="states", tests="family"),
    "bert-reranker": _BERT.but(
        model_class="BertForSequenceClassification",
        output="scores",
        num_labels=1,
        tests="engine",
        real="cross-encoder/ms-marco-MiniLM-L6-v2",
    ),
    "xlm-roberta": _ROBERTA.but(tests="family", real="FacebookAI/xlm-roberta-base"),
    "xlm-roberta-reranker": _ROBERTA.but(
        model_class="XLMRobertaForSequenceClassification", output="scores", num_labels=1
    ),
    "nomic-bert": _BERT.but(model_class="NomicBertModel", tests="family"),
    "embeddinggemma": GEMMA3.but(
        model_class="Gemma3TextModel", use_bidirectional_attention=True, output="mean", tests="family"
    ),
    "qwen3-embedding": QWEN3.but(model_class="Qwen3Model", output="lasttoken", tests="family"),
    "qwen2-both-ways": LLAMA.but(model_class="Qwen2Model", output="mean", is_causal=False),
    "qwen3-classifier": QWEN3.but(
        model_class="Qwen3ForSequenceClassification",
        output="scores",
        num_labels=1,
        oracle="transformers",
        departure="llama.cpp takes a softmax over a Qwen3 classifier's scores, even if there is only one.",
    ),
    "bert-classifier": _BERT.but(model_class="BertForSequenceClassification", output="scores", num_labels=3),
}
