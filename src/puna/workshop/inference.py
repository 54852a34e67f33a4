"""What the tools that run a model share: loading it, and taking its logits a few rows at a time."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.api.loading import Name, load
from puna.api.model import Model
from puna.errors import ContextError, ModelFileError, RequestError

_ROWS = 256  # of logits, held at a time


def opened(model: Name | Model, settings: dict[str, Any], context: int | None = None) -> AbstractContextManager[Model]:
    """A name is loaded for the time being. A model that is loaded already stays so."""
    if not isinstance(model, Model):
        settings = {"context": context, "speculate": False} | settings
        return load(model, **settings)
    if settings:
        raise RequestError(f"the model is loaded already, so {', '.join(settings)} cannot be set; give that to `load`")
    if context and context > model.context:
        raise ContextError(f"the model was loaded with a context of {model.context}, less than {context}")
    return nullcontext(model)


def spans(first: int, stop: int) -> list[range]:
    """The places whose logits are to be held together."""
    return [range(start, min(start + _ROWS, stop)) for start in range(first, stop, _ROWS)]


def finite(values: NDArray[Any]) -> NDArray[Any]:
    if not np.isfinite(values.view(np.float32)).all():
        raise ModelFileError("some logits are not finite numbers; the model or its base is damaged")
    return values
