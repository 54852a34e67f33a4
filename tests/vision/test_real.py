import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from support import relative_error

import puna

pytestmark = [pytest.mark.slow, pytest.mark.real]

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_smolvlm():
    """With two tiles and the whole, where its own settings would make thirteen views."""
    image = Image.new("RGB", (700, 300), "white")
    ImageDraw.Draw(image).ellipse((250, 50, 450, 250), "red")
    messages = [
        {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]}
    ]
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(NAME, size={"longest_edge": 1024})
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = transformers.Idefics3Processor(images, tokenizer, 64)(text=text, images=[image], return_tensors="pt")
    with torch.no_grad():
        theirs = transformers.Idefics3ForConditionalGeneration.from_pretrained(NAME, dtype=torch.float32)(**inputs)
    with puna.load(NAME, image_tokens=320) as model:
        assert model.chat_tokens(messages) == inputs.input_ids[0].tolist()
        assert relative_error(model.logits(text, images=image), theirs.logits[0].numpy()) < 1e-3
        assert model.chat(messages, max_tokens=1, temperature=0).tokens == [theirs.logits[0, -1].argmax()]
