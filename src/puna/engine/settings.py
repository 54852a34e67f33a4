from puna.options.loading import Settings
from puna.validation import Positive

__all__ = ["Positive", "Settings"]
