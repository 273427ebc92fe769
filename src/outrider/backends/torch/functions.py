"""The ops that keep no state, each as its docstring in `circuit.ops` has it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from outrider.circuit import Value, Weight, ops


def compute(
    value: Value, inputs: Sequence[Tensor], weights: Mapping[Weight, Tensor], tokens: Tensor, positions: Tensor
) -> Tensor:
    match value.op, inputs:
        case ops.Constant(weight), []:
            return weights[weight].view(1, -1)
        case ops.Embed(table), []:
            return weights[table][tokens].float()
        case ops.Linear(weight), [x]:
            return _linear(x, weights[weight])
        case ops.HeadLinear(stack), [x]:
            return (
                _linear(x.unflatten(1, (-1, stack.in_features)).transpose(0, 1), weights[stack])
                .transpose(0, 1)
                .flatten(1)
            )
        case ops.Repeat(times), [x]:
            return x.repeat_interleave(times, 1)
        case ops.Slice(start), [x]:
            return x[:, start : start + value.width]
        case ops.Concat(), _:
            return torch.cat(list(inputs), 1)
        case ops.RmsNorm(eps), [x, scale]:
            return (_unit(x.unflatten(1, (-1, scale.shape[1])), eps) * scale).flatten(1)
        case ops.L2Norm(group, eps, gain), [x]:
            return _unit(x.unflatten(1, (-1, group)), eps / group).flatten(1) * (gain * group**-0.5)
        case ops.Pointwise.ADD, [a, b]:
            return a + b
        case ops.Pointwise.SIGMOID, [a]:
            return a.sigmoid()
        case ops.Pointwise.SIGMOID_GATE, [a, b]:
            return a.sigmoid() * b
        case ops.Pointwise.SILU_GATE, [a, b]:
            return silu(a) * b
        case ops.Pointwise.SOFTPLUS_DECAY, [a, b]:
            return (softplus(a) * b).exp()
        case ops.BoundedDecay(floor), [a, b]:
            return (floor * (-a * b).sigmoid()).exp()
        case ops.Situ() as situ, [gate, up]:
            return _activate(situ, gate, up)
        case ops.Mix(eps), [norm, query, *candidates]:
            stacked = torch.stack(candidates)
            return ((_unit(stacked, eps) * norm * query).sum(-1, keepdim=True).softmax(0) * stacked).sum(0)
        case ops.Route() as route, [logits, *bias]:
            return _route(route, logits, bias)
        case ops.Experts() as experts, [x, routes]:
            return _experts(experts, x, routes, weights)
        case ops.RopeAngles(frequencies, gain), []:
            angles = positions.float()[:, None] * torch.tensor(frequencies, device=positions.device)
            return gain * torch.cat([angles.cos(), angles.sin()], 1)
        case ops.Rope(head_dim), [x, angles]:
            heads, (cos, sin) = x.unflatten(1, (-1, head_dim)), angles[:, None].chunk(2, -1)
            low, high = heads[..., : angles.shape[1]].chunk(2, -1)
            return torch.cat(
                [low * cos - high * sin, high * cos + low * sin, heads[..., angles.shape[1] :]], -1
            ).flatten(1)
    raise NotImplementedError(f"The torch backend has no {value.op}.")


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return (x.to(weight.dtype) @ weight.mT).float()


def _unit(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _activate(situ: ops.Situ | None, gate: Tensor, up: Tensor) -> Tensor:
    def cap(x: Tensor, limit: float | None) -> Tensor:
        return x if limit is None else limit * (x / limit).tanh()

    return cap(gate, situ.gate_cap) * gate.sigmoid() * cap(up, situ.up_cap) if situ else silu(gate) * up


def _route(op: ops.Route, logits: Tensor, bias: Sequence[Tensor]) -> Tensor:
    scores = logits.sigmoid() if op.sigmoid else logits.softmax(1)
    chosen = (scores + bias[0] if bias else scores).argsort(dim=1, descending=True, stable=True)[:, : op.chosen]
    shares = scores.gather(1, chosen)
    if op.normalised:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return torch.cat([chosen.float(), op.gain * shares], 1)


def _experts(op: ops.Experts, x: Tensor, routes: Tensor, weights: Mapping[Weight, Tensor]) -> Tensor:
    chosen, shares = routes.chunk(2, 1)
    outputs = x.new_zeros(*chosen.shape, op.down.out_features)
    for expert in chosen.long().unique().tolist():
        rows, places = torch.where(chosen == expert)
        gate, up = (_linear(x[rows], weights[stack][expert]) for stack in (op.gate, op.up))
        outputs[rows, places] = _linear(_activate(op.activation, gate, up), weights[op.down][expert])
    return (outputs * shares[..., None]).sum(1)
