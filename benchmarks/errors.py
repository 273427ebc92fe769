"""The one error that a benchmark reports without a traceback."""


class BenchmarkError(Exception):
    """A benchmark cannot go on. The message names the cause and, where there is one, the fix."""
