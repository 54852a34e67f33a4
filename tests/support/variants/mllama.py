"""The language model of Llama 3.2 Vision, without its images."""

from support.variants import LLAMA, LLAMA3

VARIANTS = {
    "mllama": LLAMA.but(
        model_class="MllamaForCausalLM",
        num_hidden_layers=3,
        cross_attention_layers=[1],
        rope_parameters=LLAMA3,
        oracle="transformers",
        departure="llama.cpp lacks it.",
    )
}
