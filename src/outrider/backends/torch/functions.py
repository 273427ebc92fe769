"""The ops that keep no state, each as its docstring in `circuit.ops` has it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, silu, softplus

from outrider.circuit import Value, Weight, ops


def compute(
    value: Value, inputs: Sequence[Tensor], weights: Mapping[Weight, Tensor], tokens: Tensor, positions: Tensor
) -> Tensor:
    match value.op, inputs:
        case ops.Constant(weight), []:
            return weights[weight].view(1, -1)
        case ops.Embed(table), []:
            return weights[table][tokens].float()
        case ops.LookUp(table), [index]:
            return weights[table][index[:, 0].long().clamp(0, table.num_rows - 1)]
        case ops.Token(origin), []:
            return (tokens - origin).float()[:, None]
        case ops.NgramEmbed(table) as ngrams, [earlier]:
            return weights[table][_ngram_rows(ngrams, tokens, earlier.long())].flatten(1).float()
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
        case ops.ScaleGroups(), [x, factors]:
            return (x.unflatten(1, (factors.shape[1], -1)) * factors[..., None]).flatten(1)
        case ops.SumGroups(group), [x]:
            return x.unflatten(1, (-1, group)).sum(-1)
        case ops.Slice(start), [x]:
            return x[:, start : start + value.width]
        case ops.Concat(), _:
            return torch.cat([part.expand(max(map(len, inputs)), -1) for part in inputs], 1)
        case ops.RmsNorm(eps, own_group), [x, scale]:
            size = own_group or scale.shape[1]
            return (_unit(x.unflatten(1, (-1, size)), eps) * scale.view(-1, size)).flatten(1)
        case ops.LayerNorm(eps), [x, *affine]:
            return layer_norm(x, x.shape[1:], affine[0][0], affine[1][0] if affine[1:] else None, eps)
        case ops.PlainGelu(exact), [x]:
            return gelu(x, approximate="none" if exact else "tanh")
        case ops.Clamp(), [x, low, high]:
            return x.clamp(low, high)
        case ops.L2Clip(group, eps, threshold), [x]:
            parts = x.unflatten(1, (-1, group))
            return (parts * (threshold / (parts.norm(dim=-1, keepdim=True) + eps)).clamp(max=1)).flatten(1)
        case ops.L2Norm(group, eps, gain), [x]:
            return _unit(x.unflatten(1, (-1, group)), eps / group).flatten(1) * (gain * group**-0.5)
        case ops.Pointwise.ADD, [a, b]:
            return a + b
        case ops.Pointwise.MULTIPLY, [a, b]:
            return a * b
        case ops.Affine(gain, offset), [x]:
            return gain * x + offset
        case ops.SoftCap(cap), [x]:
            return soft_cap(x, cap)
        case ops.Softplus(least, most), [x]:
            return softplus(x).clamp(least, most)
        case ops.SignedSqrt(floor), [x]:
            return x.sign() * x.abs().clamp(min=floor).sqrt()
        case ops.Pointwise.SILU, [a]:
            return silu(a)
        case ops.Pointwise.DECAY, [a, b]:
            return (a * b).exp()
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
        case ops.Situ() | ops.Gelu() | ops.ClampedSwiglu() | ops.Relu2() as activation, _:
            return _activate(activation, inputs[0], inputs[-1])
        case ops.Blend(scale_of_scores), [query, *candidates]:
            stacked = torch.stack(candidates)
            return ((stacked * query * scale_of_scores).sum(-1, keepdim=True).softmax(0) * stacked).sum(0)
        case ops.Mix(eps), [norm, query, *candidates]:
            stacked = torch.stack(candidates)
            return ((_unit(stacked, eps) * norm * query).sum(-1, keepdim=True).softmax(0) * stacked).sum(0)
        case ops.Route() as route, [logits, *extras]:
            return _route(route, logits, extras)
        case ops.Experts() as experts, [x, routes, *biases]:
            return _experts(experts, x, routes, biases, weights)
        case ops.PositionGain(beta, period, stepped), []:
            periods = 1.0 + positions // period if stepped else ((positions + 1) / period).clamp(min=1)
            return 1 + beta * periods.log()[:, None]
        case ops.RopeAngles(frequencies, gain, shift), []:
            return gain * cos_sin(positions[:, None] + shift, frequencies)
        case ops.Angles(frequencies, axes), [places]:
            return cos_sin(places, frequencies, axes)
        case ops.Rope(head_dim), [x, angles]:
            heads, (cos, sin) = x.unflatten(1, (-1, head_dim)), angles[:, None].chunk(2, -1)
            low, high = heads[..., : angles.shape[1]].chunk(2, -1)
            return torch.cat(
                [low * cos - high * sin, high * cos + low * sin, heads[..., angles.shape[1] :]], -1
            ).flatten(1)
    raise NotImplementedError(f"The torch backend has no {value.op}.")


def cos_sin(positions: Tensor, frequencies: Sequence[float], axes: Sequence[int] = ()) -> Tensor:
    """`positions` has a column for each axis."""
    angles = positions[:, list(axes) or [0]].float() * torch.tensor(frequencies, device=positions.device)
    return torch.cat([angles.cos(), angles.sin()], 1)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * (x / cap).tanh()


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return (x.to(weight.dtype) @ weight.mT).float()


def _unit(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _ngram_rows(op: ops.NgramEmbed, tokens: Tensor, earlier: Tensor) -> Tensor:
    earlier = earlier * (earlier != 0).cumprod(1) + op.end_token
    hashes = [tokens * op.multipliers[0]]
    for column, multiplier in zip(earlier.T, op.multipliers[1:], strict=True):
        hashes.append(hashes[-1] ^ column * multiplier)
    sizes = tokens.new_tensor(op.sizes)
    by_head = torch.stack(hashes[1:], 1).repeat_interleave(len(sizes) // earlier.shape[1], 1)
    return by_head % sizes + sizes.cumsum(0) - sizes


def _activate(op: ops.Activation | ops.Relu2, gate: Tensor, up: Tensor) -> Tensor:
    match op:
        case ops.Situ(gate_cap, up_cap):
            return soft_cap(gate, gate_cap) * gate.sigmoid() * soft_cap(up, up_cap)
        case ops.Gelu():
            return gelu(gate, approximate="tanh") * up
        case ops.ClampedSwiglu(alpha, limit):
            gate = gate.clamp(max=limit)
            return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
        case ops.Relu2():
            return up.relu().square()
    return silu(gate) * up


def _best(ranks: Tensor, count: int) -> Tensor:
    """Their places along the last axis. Ties go to the lowest."""
    return ranks.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _route(op: ops.Route, logits: Tensor, extras: list[Tensor]) -> Tensor:
    scales = extras.pop()[0] if op.is_scaled else None
    scores = logits.sigmoid() if op.sigmoid else logits.softmax(1)
    ranks = scores + extras[0] if extras else scores
    if op.chosen_groups < op.groups:
        grouped = ranks.unflatten(1, (op.groups, -1))
        group_ranks = grouped.topk(2).values.sum(-1)
        is_kept = torch.zeros_like(group_ranks, dtype=torch.bool).scatter(1, _best(group_ranks, op.chosen_groups), True)
        ranks = grouped.where(is_kept[..., None], -torch.inf).flatten(1)
    chosen = _best(ranks, op.chosen)
    shares = scores.gather(1, chosen)
    if op.normalised:
        shares = shares / (shares.sum(1, keepdim=True) + op.eps)
    return torch.cat([chosen.float(), op.gain * shares * (1 if scales is None else scales[chosen])], 1)


def _experts(
    op: ops.Experts, x: Tensor, routes: Tensor, biases: Sequence[Tensor], weights: Mapping[Weight, Tensor]
) -> Tensor:
    chosen, shares = routes.chunk(2, 1)
    outputs = x.new_zeros(*chosen.shape, op.down.out_features)
    for expert in chosen.long().unique().tolist():
        rows, places = torch.where(chosen == expert)
        inner = [_linear(x[rows], weights[stack][expert]) for stack in op.stacks[:-1]]
        if biases:
            inner_biases = biases[0].view(-1, op.up.out_features, 2)[expert]
            inner = [inner[0] + inner_biases[:, 0], inner[1] + inner_biases[:, 1]]
        result = _linear(_activate(op.activation, inner[0], inner[-1]), weights[op.down][expert])
        outputs[rows, places] = result + biases[1].view(-1, result.shape[1])[expert] if biases else result
    return (outputs * shares[..., None]).sum(1)
