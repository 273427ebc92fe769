"""Decides which instructions run on the GPU and which on the CPU. Their weights and states follow from that."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from outrider.backends import Split
from outrider.backends.cuda import instructions as kernels
from outrider.backends.native.buffers import owner_of
from outrider.backends.native.formulas import formula_of
from outrider.backends.native.fusion import Instruction, Matmul, fuse, reads
from outrider.circuit import FORWARD, Graph, State, Value, Weight, ops

_LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")
# The instruction that ProgramWriter makes of an op. The formulas are `pointwise` too.
_INSTRUCTIONS: Mapping[str, tuple[type, ...]] = {
    "attention": (ops.Attend, ops.ReadKv),
    "causal_conv": (ops.CausalConv,),
    "choose_keys": (ops.ChooseKeys,),
    "delta_rule": (ops.DeltaRule, ops.Scan),
    "earlier": (ops.Earlier,),
    "embed": (ops.Embed,),
    "experts": (ops.Experts,),
    "group_sum": (ops.SumGroups,),
    "head_matmul": (ops.HeadLinear,),
    "latent_attention": (ops.AttendLatent,),
    "matmul": (ops.Linear,),
    "mix": (ops.Mix, ops.Blend),
    "ngram_embed": (ops.NgramEmbed,),
    "norm": (ops.RmsNorm, ops.L2Norm, ops.L2Clip),
    "pointwise": (ops.Concat,),
    "position_gain": (ops.PositionGain,),
    "repeat": (ops.Repeat, ops.ScaleGroups),
    "rope": (ops.Rope,),
    "rope_angles": (ops.RopeAngles,),
    "route": (ops.Route,),
    "store_kv": (ops.StoreKv,),
    "store_latent": (ops.StoreLatent,),
    "tokens": (ops.Token,),
}
_INSTRUCTION_OF = {kind: name for name, kinds in _INSTRUCTIONS.items() for kind in kinds}


@dataclass(frozen=True)
class Placement:
    """Where a workload's parts are. A weight may be on both sides; a state is on one."""

    on_cpu: Mapping[str, Sequence[bool]]  # by graph: for each of its instructions
    gpu_weights: frozenset[Weight]
    cpu_weights: frozenset[Weight]
    resident: Mapping[Weight, int]  # of each stack that both sides share: how many of its first experts the GPU has
    cpu_states: frozenset[str]
    cpu_work: tuple[str, ...]  # for people to read


def list_splits(forward: Graph) -> list[Split]:
    """From none to the most. Each moves to the CPU what a token reads least of."""
    experts = max(
        (value.op.up.stack_size or 0 for value in forward.values if isinstance(value.op, ops.Experts)), default=0
    )
    return [
        Split(),
        *(Split(True, count) for count in range(experts + 1)),
        *(Split(True, experts, count + 1) for count in range(max(_layers(forward)) + 1)),
    ]


def place(graphs: Mapping[str, Graph], split: Split) -> Placement:
    """Only the forward graph is split, so a head's drafts stay on the GPU."""
    missing = frozenset(name for name in _INSTRUCTIONS if not hasattr(kernels, name))
    return _place(tuple(graphs.items()), split, missing)


@lru_cache(maxsize=32)
def _place(graphs: tuple[tuple[str, Graph], ...], split: Split, missing: frozenset[str]) -> Placement:
    forward = dict(graphs)[FORWARD]
    steps = [(name, instruction) for name, graph in graphs for instruction in _fuse(graph)]
    shared = {weight for name, graph in graphs if name != FORWARD for weight in graph.weights}
    layers, moved, unsupported, has_lookups = iter(_layers(forward)), [], set(), False
    for name, instruction in steps:
        kind, is_moved = _kind(instruction), False
        if name == FORWARD:
            is_lookup = (
                kind in (ops.Embed, ops.NgramEmbed) and split.lookups and shared.isdisjoint(_weights(instruction))
            )
            has_lookups |= is_lookup
            is_moved = next(layers) < split.layers or is_lookup or _resident_experts(instruction, split) == 0
        if _name_of(instruction) in (None, *missing):
            unsupported.add(kind.__name__)
            is_moved = True
        moved.append(is_moved)
    cpu_states = {_state(instruction) for (_, instruction), is_moved in zip(steps, moved, strict=True) if is_moved}
    cpu_states.discard(None)

    on_cpu: dict[str, list[bool]] = {name: [] for name, _ in graphs}
    gpu_weights, cpu_weights, resident = set[Weight](), set[Weight](), dict[Weight, int]()
    for (name, instruction), is_moved in zip(steps, moved, strict=True):
        on_cpu[name].append(is_moved or _state(instruction) in cpu_states)
        (cpu_weights if on_cpu[name][-1] else gpu_weights).update(_weights(instruction))
        if name == FORWARD and not on_cpu[name][-1] and (count := _resident_experts(instruction, split)):
            cpu_weights.update(_weights(instruction))
            resident |= {weight: count for weight in _weights(instruction) if weight.stack_size}
    work = tuple(_describe(forward, split, has_lookups, sorted(unsupported)))
    states = frozenset(filter(None, cpu_states))
    return Placement(on_cpu, frozenset(gpu_weights), frozenset(cpu_weights), resident, states, work)


def _describe(forward: Graph, split: Split, has_lookups: bool, unsupported: list[str]) -> Iterator[str]:
    most = list_splits(forward)[-1]
    if has_lookups:
        yield "the embeddings"
    if split.experts:
        yield f"{split.experts} of each layer's {most.experts} experts"
    if split.layers:
        yield f"{split.layers} of {most.layers} layers"
    if unsupported:
        yield f"ops with no GPU kernel ({', '.join(unsupported)})"


def _resident_experts(instruction: Instruction, split: Split) -> int | None:
    """None unless the split takes experts from this instruction."""
    if split.experts and isinstance(instruction, Value) and isinstance(instruction.op, ops.Experts):
        return max((instruction.op.up.stack_size or 0) - split.experts, 0)
    return None


@lru_cache(maxsize=2)
def _layers(forward: Graph) -> list[int]:
    """Each instruction's layer. A circuit has none, so one begins where the weights' names have a higher number."""
    layers = [0]
    for instruction in _fuse(forward):
        numbers = (_LAYER_NUMBER.search(weight.name) for weight in _weights(instruction))
        layers.append(max([layers[-1], *(int(number[1]) for number in numbers if number)]))
    return layers[1:]


_fuse = lru_cache(maxsize=16)(fuse)


def _kind(instruction: Instruction) -> type:
    return ops.Linear if isinstance(instruction, Matmul) else type(instruction.op)


def _name_of(instruction: Instruction) -> str | None:
    """None for an op that only the native backend knows."""
    if isinstance(instruction, Matmul) or _kind(instruction) in _INSTRUCTION_OF:
        return _INSTRUCTION_OF[_kind(instruction)]
    try:
        formula_of(instruction.op)
    except NotImplementedError:
        return None
    return "pointwise"


def _weights(instruction: Instruction) -> list[Weight]:
    """Its own, and the constants that it reads."""
    own = instruction.weights if isinstance(instruction, Matmul) else vars(instruction.op).values()
    inputs = (owner_of(value).op for value in reads(instruction))
    return [w for w in own if isinstance(w, Weight)] + [op.weight for op in inputs if isinstance(op, ops.Constant)]


def _state(instruction: Instruction) -> str | None:
    settings = () if isinstance(instruction, Matmul) else vars(instruction.op).values()
    return next((setting.name for setting in settings if isinstance(setting, State)), None)
