"""What the functions of a formula mean in a kernel."""

from collections.abc import Callable

from puna.kernels import maths
from puna.kernels.language import maximum, minimum
from puna.kernels.values import Value

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "max": lambda a, b: maximum(b, a),
    "min": lambda a, b: minimum(b, a),
    **{name: getattr(maths, name) for name in ("exp", "sigmoid", "softplus", "tanh", "erf")},
}
