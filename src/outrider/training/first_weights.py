"""The weights of a new head. It starts as the best linear map, plus a copy of what followed the same place before.

A short run would take most of its time to find those two.
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from outrider.circuit import Circuit, Weights
from outrider.models.layers.induction_head import ATTENTION
from outrider.models.layers.mtp import HEAD, head_weights
from outrider.training.batches import Rows
from outrider.training.head import Tables

_RIDGE = 0.05
_LEAST_SPREAD = 1 / 16  # of a channel, relative to a typical one
_GAINS = {"down_proj": 0.1, "gate_proj": 0.2}  # of random matrices
_MIXES = {"q_mix": 0.7, "k_mix": 0.7, "v_mix": 0.5}  # of a token's embedding, beside a hidden state


def new_tensors(circuit: Circuit, sample: Rows, tables: Tables, generator: torch.Generator) -> dict[str, Tensor]:
    """A head of another kind is only ever restored from a saved state, so it gets mere placeholders."""
    tensors = {}
    for weight in head_weights(circuit):
        module = weight.name.split(".")[-2]
        if len(weight.shape) == 1:
            tensors[weight.name] = torch.full(weight.shape, _MIXES.get(module, 1.0))
        else:
            spread = _GAINS.get(module, 1) * weight.in_features**-0.5
            tensors[weight.name] = spread * torch.randn(weight.shape, generator=generator)
    if ATTENTION["k_mix"].tensor("weight").name not in tensors:
        return tensors

    def get(w: Weights) -> Tensor:
        return tensors[w.tensor("weight").name]

    def put(w: Weights, **values: Tensor) -> None:
        tensors.update({w.tensor(name).name: value.contiguous().clone() for name, value in values.items()})

    inputs = []
    for name, x in (("token_norm", tables.embedding[tables.places[sample.tokens]]), ("hidden_norm", sample.before)):
        x, mean, spread = _standardise(rms_norm(x, x.shape[1:]))
        put(HEAD[name], weight=1 / spread, bias=-mean / spread)
        inputs.append(x)
    after, mean, spread = _standardise(sample.after)
    put(HEAD["norm"], weight=spread, bias=mean)
    put(HEAD["fc"], weight=_linear_fit(torch.cat(inputs, 1), after))

    match, carry = (torch.nn.init.orthogonal_(get(ATTENTION[x]), generator=generator) for x in ("q_proj", "v_proj"))
    put(ATTENTION["k_proj"], weight=match)
    put(ATTENTION["o_proj"], weight=carry.T)
    return tensors


def _standardise(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The channels of a hidden state differ widely in mean and size."""
    mean, spread = x.mean(0), x.std(0, correction=0)
    spread = spread.clamp(min=_LEAST_SPREAD * float(x.square().mean().sqrt()) + 1e-12)
    return (x - mean) / spread, mean, spread


def _linear_fit(inputs: Tensor, outputs: Tensor) -> Tensor:
    covariance = inputs.T @ inputs / len(inputs) + _RIDGE * torch.eye(inputs.shape[1], device=inputs.device)
    fit = torch.linalg.solve(covariance, inputs.T @ outputs / len(inputs)).T
    return fit * (len(fit) ** 0.5 / (fit.norm() + 1e-12))  # as large as a random matrix, which the rate is made for
