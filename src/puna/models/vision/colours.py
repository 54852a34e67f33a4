"""The means and standard deviations that normalize images, for files that do not state them."""

Colours = dict[str, list[float]]  # under the names that both processors and GGUF give them

CLIP: Colours = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
HALVES: Colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
UNCHANGED: Colours = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
