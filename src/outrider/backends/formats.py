"""The weight formats that Outrider has kernels for. The table itself is in native/formats.h."""

from outrider.backends.native._native import Format


def runs_as_stored(ggml_type: str) -> bool:
    """Whether a matrix of this quantised type, such as Q4_K, keeps its blocks. Any other is widened."""
    return ggml_type in Format.__members__ and Format[ggml_type].is_ggml
