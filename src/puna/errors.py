"""Expected failures. Each message is one line that names the cause and, where there is one, the remedy."""


class PunaError(Exception):
    """Base of every expected failure."""


class ModelNotFoundError(PunaError):
    """A name or path leads to no model, or the model could not be downloaded."""


class ModelFileError(PunaError):
    """A model's files are damaged or contradict themselves."""


class UnsupportedError(PunaError):
    """A valid model or request needs something that puna does not have."""


class RequestError(PunaError, ValueError):
    """An argument is invalid. Only that call fails."""


class ContextError(RequestError):
    """A prompt has more tokens than the context holds. `tokens` is a lower bound where counting all would be slow."""

    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens
        self.context = context


class DeviceError(PunaError):
    """A GPU is missing or cannot be used."""


class ResourceError(PunaError):
    """The machine lacks the memory, disk space or permission for the job."""
