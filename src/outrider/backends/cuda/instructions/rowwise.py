"""The instructions in which each row stands alone. The structures have their twins in kernels/row_stages.cuh."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_float, c_int32, c_void_p

import numpy as np

from outrider.backends.cuda.arrays import DeviceArray
from outrider.backends.cuda.builder import Builder
from outrider.backends.cuda.instructions.row_fusion import Load, Stage, add_stage, is_held, load_of
from outrider.backends.cuda.operands import Rows, rows_of
from outrider.backends.native._native import Function


class _Pointwise(ctypes.Structure):
    _fields_ = (("other", Load), ("first", c_float), ("second", c_float), ("is_swapped", c_bool))


class _Norm(ctypes.Structure):
    _fields_ = (("weight", Rows), ("eps", c_float), ("gain", c_float), ("clips", c_bool))


class _GroupSum(ctypes.Structure):
    _fields_ = (("sums", Rows),)


class _Rope(ctypes.Structure):
    _fields_ = (("angles", Rows),)


class _RopeAngles(ctypes.Structure):
    _fields_ = (
        ("frequencies", c_void_p),
        ("axes", c_void_p),
        ("pairs", c_int32),
        ("gain", c_float),
        ("shift", c_int32),
    )


class _PositionGain(ctypes.Structure):
    _fields_ = (("beta", c_float), ("period", c_int32), ("is_stepped", c_bool))


def pointwise(
    builder: Builder,
    function: Function,
    a: DeviceArray,
    b: DeviceArray | None,
    out: DeviceArray,
    first: float = 0,
    second: float = 0,
) -> None:
    other, source, is_swapped = Load(), None, False
    if b is not None and b != a:
        if is_swapped := not is_held(builder, a) and is_held(builder, b):
            a, b = b, a
        other, source = load_of(builder, b, out)
    settings = _Pointwise(other, first, second, is_swapped)
    add_stage(builder, Stage(f"Pointwise<{function.value}>", settings, a, out, [source]))


def repeat(builder: Builder, x: DeviceArray, out: DeviceArray, factors: DeviceArray | None = None) -> None:
    load = Load(rows_of(x), out.shape[1] // x.shape[1])
    if factors is None:
        add_stage(builder, Stage("Load", load, None, out, [x]))
    else:
        add_stage(builder, Stage(f"Pointwise<{Function.MULTIPLY.value}>", _Pointwise(load), factors, out, [x]))


def norm(
    builder: Builder,
    x: DeviceArray,
    weight: DeviceArray | None,
    out: DeviceArray,
    group: int,
    eps: float,
    gain: float,
    clips: bool = False,
) -> None:
    add_stage(builder, Stage("Norm", _Norm(rows_of(weight), eps, gain, clips), x, out, [weight], group))


def group_sum(builder: Builder, x: DeviceArray, out: DeviceArray) -> None:
    add_stage(builder, Stage("GroupSum", _GroupSum(rows_of(out)), x, group=x.shape[1] // out.shape[1], writes=[out]))


def rope(builder: Builder, x: DeviceArray, angles: DeviceArray, out: DeviceArray, head_dim: int) -> None:
    add_stage(builder, Stage("Rope", _Rope(rows_of(angles)), x, out, [angles], head_dim))


def rope_angles(
    builder: Builder,
    frequencies: Sequence[float],
    gain: float,
    out: DeviceArray,
    shift: int = 0,
    axes: Sequence[int] = (),
) -> None:
    table = builder.constant(np.array(frequencies, np.float32))
    chosen = builder.constant(np.array(axes or [0] * len(frequencies), np.int32))
    add_stage(
        builder, Stage("RopeAngles", _RopeAngles(table.address, chosen.address, len(frequencies), gain, shift), out=out)
    )


def position_gain(builder: Builder, beta: float, period: int, stepped: bool, out: DeviceArray) -> None:
    add_stage(builder, Stage("PositionGain", _PositionGain(beta, period, stepped), out=out))
