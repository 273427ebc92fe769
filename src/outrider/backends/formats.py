"""The weight formats that Outrider has kernels for. The table itself is in native/formats.h."""

from collections.abc import Mapping

from outrider.backends.native._native import Format
from outrider.circuit import Weight
from outrider.circuit.stored import StoredAs

WIDENED = "widened"  # the value of `weights` that keeps the first release's bits


def runs_as_stored(ggml_type: str) -> bool:
    """Whether a matrix of this quantised type, such as Q4_K, can keep its blocks. Any other is widened."""
    return ggml_type in Format.__members__ and Format[ggml_type].is_ggml


def was_widened(form: StoredAs) -> bool:
    """Whether the first release widened a matrix that can now keep its blocks."""
    return Format[form.type].is_coded


def choose_formats(weights: str, stored: Mapping[Weight, StoredAs]) -> tuple[str, Mapping[Weight, StoredAs]]:
    """What a value of `weights` means: a precision, and the matrices that run as stored instead."""
    if weights == WIDENED:
        return "q8", {weight: form for weight, form in stored.items() if not was_widened(form)}
    return ("q8", stored) if weights == "auto" else (weights, {})
