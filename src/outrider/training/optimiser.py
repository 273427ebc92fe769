"""Muon for the matrices and Adam for the rest. torch's own Muon works in bf16, which is very slow on most CPUs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.05
_VECTOR_RATE = 3.0  # relative to the matrices'
_MOST_BLOCK_ROWS = 144  # the cost of a step, per value, grows with this
# Odd quintics that together bring singular values near 1. The coefficients are from modded-nanogpt.
_ROUNDS = ((4.0848, -6.8946, 2.927), (3.7418, -5.5913, 2.3037), (2.8366, -3.0525, 1.2012))


class Optimiser:
    """Muon for a head's matrices, and Adam for its vectors."""

    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
        self._matrices = [tensor for tensor in trained if tensor.dim() == 2]
        self._momenta = [torch.zeros_like(matrix) for matrix in self._matrices]
        self._adam = torch.optim.Adam([tensor for tensor in trained if tensor.dim() != 2], betas=(0.9, 0.98))
        self._dtype = dtype

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Applies the gradients, and clears them.

        `rate` is the typical change of a matrix's value, times the square root of its inputs.
        """
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            direction = matrix.grad.lerp_(momentum, _MOMENTUM).to(self._dtype)
            matrix.mul_(1 - rate * _WEIGHT_DECAY)
            wide, target = (direction.T, matrix.T) if len(matrix) > matrix.shape[1] else (direction, matrix)
            rows = max(count for count in range(1, _MOST_BLOCK_ROWS + 1) if len(wide) % count == 0)
            blocks, gain = wide.unflatten(0, (-1, rows)), (wide.shape[1] / matrix.shape[1]) ** 0.5
            target.sub_(_orthogonalise(blocks).flatten(0, 1), alpha=rate * gain)
            matrix.grad = None
        self._adam.param_groups[0]["lr"] = rate * _VECTOR_RATE
        self._adam.step()
        self._adam.zero_grad()

    def state(self) -> dict[str, Any]:
        return {"momenta": self._momenta, "adam": self._adam.state_dict()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for momentum, saved in zip(self._momenta, state["momenta"], strict=True):
            momentum.copy_(saved)
        self._adam.load_state_dict(state["adam"])


def _orthogonalise(x: Tensor) -> Tensor:
    """Of each matrix in a stack. Rows are first scaled so that no singular value exceeds 1, but many come close."""
    gram = x @ x.mT
    scales = (gram.abs().sum(2, keepdim=True) + 1e-30).rsqrt()
    x, gram = x * scales, gram * scales * scales.mT
    for index, (a, b, c) in enumerate(_ROUNDS):
        gram = x @ x.mT if index else gram
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
