"""puna.compat's downloads, from a stand-in for Hugging Face."""

import pytest
from support.tiny import tiny

import puna
from puna.compat import Llama


def test_the_one_matching_file_is_downloaded_and_loaded(hub, tmp_path):
    hub.repositories["owner/repo"] = {"sub/a-Q8_0.gguf": tiny("llama").gguf.read_bytes(), "a-Q4_0.gguf": b"other"}
    llm = Llama.from_pretrained("owner/repo", filename="*Q8_0.gguf", local_dir=tmp_path / "models", vocab_only=True)
    assert llm.model_path == str(tmp_path / "models" / "sub" / "a-Q8_0.gguf")
    assert llm.tokenize(b"sky", add_bos=False) == puna.load_tokenizer(tiny("llama").gguf).tokenize("sky")
    for pattern in ("*.gguf", "*Q5*"):
        with pytest.raises(ValueError, match=r"a-Q4_0\.gguf"):
            Llama.from_pretrained("owner/repo", pattern)
    assert [name for name, _ in hub.downloads] == ["sub/a-Q8_0.gguf"]
    with pytest.raises(puna.ModelNotFoundError, match="owner/absent"):
        Llama.from_pretrained("owner/absent", "*.gguf")
