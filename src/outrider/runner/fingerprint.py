"""A fingerprint: a hash of all that decides the bits of a graph's state. Stored state is filed under it."""

import hashlib
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from enum import Enum

from outrider import host
from outrider.backends import Encoder, Model
from outrider.circuit import Graph, State, Weight, ops
from outrider.runner.runner import Runner

# Raise it whenever a kernel's results change, even in their last bit: stored state would no longer be exact.
_ARITHMETIC_VERSION = 1


def fingerprint(runner: Runner, graph: Graph, input_source: bytes = b"") -> bytes:
    """It covers all of the graph's weights. `input_source` is the fingerprint of what gives it hidden states."""
    dtypes = runner.plan.layout.workload.formats
    formats = sorted({dtypes[state.storage].value + state.storage for state in graph.states if state.storage})
    digest = hashlib.blake2b(f"{_rounding(runner.arithmetic)} {formats}".encode() + input_source, digest_size=16)
    digest.update(_describe(graph, runner.model, runner.arithmetic))
    digest.update(runner.plan.circuit.adapter)  # which is empty without one
    return digest.digest()


def tower_fingerprint(tower: Encoder, graphs: Iterable[Graph], forward: Graph, arithmetic: str) -> bytes:
    """It covers a tower's graphs and weights, and the settings of `forward` that only an image's rows meet."""
    axes = [value.op.axes for value in forward.values if isinstance(value.op, ops.RopeAngles)]
    sees_ahead = [value.op.is_bidirectional for value in forward.values if isinstance(value.op, ops.Attend)]
    digest = hashlib.blake2b(f"{_rounding(arithmetic)} {axes} {sees_ahead}".encode(), digest_size=16)
    for graph in graphs:
        digest.update(_describe(graph, tower, arithmetic))
    return digest.digest()


def _rounding(arithmetic: str) -> str:
    """Native RoPE calls the C library, whose last bits on Windows are not those of Linux."""
    system = "" if host.IS_POSIX or arithmetic == "universal" else " on Windows"
    return f"{_ARITHMETIC_VERSION} {arithmetic}{system}"


def _describe(graph: Graph, model: Model | Encoder, arithmetic: str) -> bytes:
    numbers, lines = {value: index for index, value in enumerate(graph.values)}, []
    for value in graph.values:
        settings = _rounded(_settings(value.op)) if arithmetic == "universal" else _settings(value.op)
        lines.append(f"{settings} {[numbers[operand] for operand in value.inputs]} {value.width}".encode())
    return b"".join([*lines, *map(model.weight_digest, graph.weights)])


def _settings(op: object) -> object:
    """Weights and states are left out: their names do not matter, and their sizes show in the bytes and widths."""
    if isinstance(op, Enum):
        return op.name
    assert is_dataclass(op)
    shown = [
        field for field in fields(op) if field.repr
    ]  # the others matter only to images, which have keys of their own
    values = [getattr(op, field.name) for field in shown if getattr(op, field.name) != field.default]
    return type(op).__name__, [value for value in values if not isinstance(value, Weight | State)]


def _rounded(settings: object) -> object:
    """Without a float's last digits, which a C library's pow may decide. Kernels take only the first 24 bits."""
    if isinstance(settings, list | tuple):
        return [_rounded(setting) for setting in settings]
    return f"{settings:.12g}" if isinstance(settings, float) else settings
