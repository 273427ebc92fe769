"""Random matrices in any format, packed for `Twins`."""

import numpy as np

from outrider.backends.native._native import COLUMN_GROUP, Format, matrix_bytes, staged_row_bytes
from outrider.backends.native.grids import grid_of
from outrider.doctor.random_data import draw_blocks
from tests.support.twins import HostMatrix, native_device


def draw_matrix(
    rng, kind, outputs, inputs, *, members=None, is_scaled=False, is_reordered=False, is_noise=False, packer=None
):
    """With `is_noise`, a ggml type's scales are any bytes too."""
    packer = packer or native_device()
    if members:
        outputs = members * (outputs + -outputs % COLUMN_GROUP)
    scales = rng.uniform(0.5, 2, inputs).astype(np.float32) if is_scaled else None
    order = rng.permutation(inputs).astype(np.int32) if is_reordered else None
    data = np.zeros(matrix_bytes(Format[kind], outputs, inputs), np.uint8)
    matrix = HostMatrix(data, Format[kind], outputs, inputs, scales, order, grid_of(Format[kind]))
    if Format[kind].is_ggml:
        blocks = draw_blocks(rng, kind, (outputs, inputs))
        packer.repack(matrix.native(), rng.integers(0, 256, blocks.shape, np.uint8) if is_noise else blocks, 0)
    else:
        packer.pack(matrix.native(), rng.standard_normal((outputs, inputs), np.float32) * inputs**-0.5, 0)
    return matrix


class StagingRoom:
    """The memory in which the native kernels stage their inputs. A GPU uses its own."""

    def __init__(self, size_bytes=1 << 20):
        self.memory, self._taken = np.zeros(size_bytes, np.uint8), 0

    def beside(self, matrix, vectors):
        start = self._taken
        self._taken += vectors * staged_row_bytes(matrix.format, matrix.in_features)
        assert self._taken <= len(self.memory)
        return matrix, self.memory[start : self._taken]
