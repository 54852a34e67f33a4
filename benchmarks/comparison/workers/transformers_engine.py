"""The job of `images.py`, done with transformers."""

import sys
import time

import torch
import transformers
from PIL import Image
from protocol import serve


def see(folder, type, threads, text, photo, side):
    torch.set_num_threads(threads)
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, size={"longest_edge": side})
    processor = transformers.Idefics3Processor(images, transformers.AutoTokenizer.from_pretrained(folder), 64)
    dtype = {"bf16": torch.bfloat16, "f32": torch.float32}[type]
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=dtype)
    model.generate(**processor(text="Hello", return_tensors="pt"), max_new_tokens=1)
    start = time.perf_counter()
    inputs = processor(text=text, images=[Image.open(photo)], return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1, do_sample=False)
    slots = int((inputs.input_ids == model.config.image_token_id).sum())
    return {"seconds": time.perf_counter() - start, "image_tokens": slots}


if __name__ == "__main__":
    serve(sys.modules[__name__])
