"""Cross-attention to images, for a decoder whose image embeddings are its source and are not among its tokens.

One token stands for each image. Text from that token on attends to the image, and to any images whose tokens came
directly before it.
"""

from puna.graph.value import Value
from puna.nn.attention import attend, write_cross_kv_cache
from puna.nn.batch import Batch
from puna.nn.embeddings_and_heads import input_embeddings

ATTENDS, IS_MARKER = range(2)  # flags in the input embeddings: the token attends to an image, or stands for one


class ImageCrossAttention:
    def __init__(self, batch: Batch, width: int) -> None:
        self._batch = batch
        self._sees = input_embeddings(batch, ATTENDS, 1)
        self.rows = input_embeddings(batch.source(), 0, width)

    def marked(self, x: Value, marker: Value) -> Value:
        """x, with `marker` as the embedding of each token that stands for an image."""
        is_marker = input_embeddings(self._batch, IS_MARKER, 1)
        return x - x * is_marker + marker * is_marker

    def attend(self, q: Value, k: Value, v: Value, heads: int) -> Value:
        """Attend to the images. `k` and `v` must be computed from `rows`."""
        return attend(q, write_cross_kv_cache(k, v, heads, self._batch, spans=True))

    def added(self, x: Value, change: Value) -> Value:
        """Add `change` for the tokens that attend to an image. A step without such tokens skips the work."""
        changed = x + change * self._sees
        self._batch.outcome.without_images[changed] = x
        return changed
