"""Errors that a user can cause. Each message names the cause and, where there is one, the fix."""


class OutriderError(Exception):
    """The base of every error that a user can cause."""


class CheckpointError(OutriderError):
    """A model cannot be found, read or run."""


class OptionError(OutriderError, ValueError):
    """An option is out of range, or the options do not fit the memory budget."""


class RequestError(OutriderError, ValueError):
    """One request cannot be served. Other requests are unharmed."""


class ContextError(RequestError):
    """The prompt does not fit. Agents recognise this error, and shorten their history."""

    def __init__(self, message: str, prompt_tokens: int, context_tokens: int) -> None:
        super().__init__(message, prompt_tokens, context_tokens)  # all of them, so that it can be pickled
        self.message, self.context_tokens = message, context_tokens
        self.prompt_tokens = prompt_tokens  # those counted, if a huge prompt was refused from its beginning

    def __str__(self) -> str:
        return self.message


class BlobError(OutriderError, ValueError):
    """Stored state is damaged, or is not this model's."""
