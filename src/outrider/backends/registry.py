"""The backends, by the value of the `backend` option."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from outrider.backends import Arithmetic, Backend, DiskUse, EncoderWorkload, GpuUse, Layout, Split, Workload
from outrider.backends.cuda import devices
from outrider.backends.cuda.detection import usable_gpu
from outrider.backends.formats import WIDENED
from outrider.backends.native.layout import NativeLayout
from outrider.backends.native.model import NativeBackend
from outrider.backends.native.packed_weights import plan_disk
from outrider.backends.native.storage import PRECISIONS
from outrider.backends.torch.layout import TorchLayout
from outrider.circuit import Graph
from outrider.errors import OptionError


@dataclass(frozen=True)
class GpuKind:
    """What is known of a backend that has a GPU's memory besides the host's."""

    devices: str  # a pattern of the values of that option
    device_names: tuple[str, ...]  # the same for people to read, the default first
    find: Callable[[], str | None]  # the name of a GPU that it could use
    memory: Callable[[str], tuple[int, int]]  # a device's free bytes, and all of them
    splits: Callable[[Graph], list[Split]]  # of a forward graph, from the least to the most
    use: Callable[[Any], GpuUse]  # takes a layout


@dataclass(frozen=True)
class BackendKind:
    """What is known of a backend before it is opened."""

    plan: Callable[[Workload], Layout]
    open: Callable[[str, int | None, Arithmetic], Backend]  # takes the `device`, `threads` and `arithmetic` options
    weights: tuple[str, ...]  # the values of that option that it takes, besides auto
    small_weights: tuple[str, ...]  # those to suggest when a model does not fit
    auto_weights: tuple[str, str] = ("auto", "auto")  # what auto means on the CPU, and on another device
    arithmetics: tuple[Arithmetic, ...] = ("native",)  # those that it has, the default first
    is_cpu_only: bool = False
    plan_disk: Callable[[Any], DiskUse | None] | None = None  # takes a layout, if the backend has a weight cache
    gpu: GpuKind | None = None


def _cuda(module: str) -> Any:
    """Imported when it is first used, so that no other start pays for it."""
    return import_module(f"outrider.backends.cuda.{module}")


def _open_torch(device: str, threads: int | None, _: Arithmetic) -> Backend:
    try:
        from outrider.backends.torch.backend import TorchBackend
    except ImportError as error:
        raise OptionError(
            f"The torch backend needs torch, which cannot be imported ({error}). Install it, or the extra: "
            "pip install '.[torch]'."
        ) from None
    return TorchBackend(device, threads)


BACKENDS: Mapping[str, BackendKind] = {
    "native": BackendKind(
        NativeLayout,
        lambda _, threads, arithmetic: NativeBackend(threads, arithmetic),
        (*PRECISIONS, WIDENED),
        ("q8", "q4"),
        arithmetics=("native", "universal"),
        is_cpu_only=True,
        plan_disk=plan_disk,
    ),
    "torch": BackendKind(TorchLayout, _open_torch, ("f32", "bf16"), ("bf16",), auto_weights=("f32", "bf16")),
    "cuda": BackendKind(
        lambda workload: _cuda("layout").CudaLayout(workload),
        lambda device, threads, _: _cuda("backend").CudaBackend(device, threads),
        (*PRECISIONS, WIDENED),
        ("q8", "q4"),
        arithmetics=("universal",),
        plan_disk=lambda layout: plan_disk(layout.native),
        gpu=GpuKind(
            devices.PATTERN,
            devices.NAMES,
            usable_gpu,
            devices.memory_bytes,
            splits=lambda forward: _cuda("placement").list_splits(forward),
            use=lambda layout: layout.gpu,
        ),
    ),
}


def plan_encoder(workload: EncoderWorkload, backend: str = "native") -> Layout:
    """What a backend's `load_encoder` takes. One with a GPU runs encoders on the host."""
    return BACKENDS["native" if BACKENDS[backend].gpu else backend].plan(workload)
