"""For a decoder whose images are not among its tokens. Their rows are its source, to which some layers attend.

One token stands for each image. From it on, text sees that image, and any whose tokens came just before.
"""

from puna.graph.value import Value
from puna.nn.attention import attend, write_cross_kv_cache
from puna.nn.batch import Batch
from puna.nn.ends import input_embeddings

SEES, MARKS = range(2)  # the columns that are supplied with such text, each 0 or 1


class ImageCrossAttention:
    def __init__(self, batch: Batch, width: int) -> None:
        self._batch = batch
        self._sees = input_embeddings(batch, SEES, 1)
        self.rows = input_embeddings(batch.source(), 0, width)

    def marked(self, x: Value, marker: Value) -> Value:
        """With another embedding for each token that stands for an image."""
        marks = input_embeddings(self._batch, MARKS, 1)
        return x - x * marks + marker * marks

    def attend(self, q: Value, k: Value, v: Value, heads: int) -> Value:
        """The keys and values are made from `rows`."""
        return attend(q, write_cross_kv_cache(k, v, heads, self._batch, spans=True))

    def added(self, x: Value, change: Value) -> Value:
        """Changed for the tokens that see an image. A step that has none skips the work."""
        changed = x + change * self._sees
        self._batch.outcome.without_images[changed] = x
        return changed
