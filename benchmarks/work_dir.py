"""The benchmark models' files, made when they are first asked for."""

import importlib.util
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import commands
from benchmarks.errors import BenchmarkError

HUB_MODELS = {"s360": "HuggingFaceTB/SmolLM2-360M-Instruct", "s135": "HuggingFaceTB/SmolLM2-135M-Instruct"}
FAMILY_MODELS = ("gemma4", "gpt-oss", "lfm2", "granite")  # a few layers each, in make_family.py
MODELS = ("hybrid", "moe", *HUB_MODELS)

log = logging.getLogger(__name__)


def default_work_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outrider" / "benchmarks"


@dataclass(frozen=True)
class WorkDir:
    """Holds the checkpoint folder `NAME`, the file `NAME.gguf` (bf16), and its quantised copies."""

    folder: Path  # absolute, as the programs that read it run elsewhere
    peer_bin: Path | None = None

    def checkpoint(self, model: str) -> Path:
        path = self.folder / model
        if not path.exists():
            with making(path) as partial:
                if model in HUB_MODELS:
                    _download(HUB_MODELS[model], partial)
                elif model in FAMILY_MODELS:
                    _run_module("make_family", partial, model, needs=("safetensors",))
                else:
                    _run_module("make_hybrid", partial, model, needs=("torch", "transformers"))
        return path

    def gguf(self, model: str, bits: int) -> Path:
        path = self.folder / f"{model}-Q{bits}_0.gguf"
        if not path.exists():
            quantize, source = self._find_quantize(), self._bf16_gguf(model)
            with making(path) as partial:
                commands.run([quantize, source, partial, f"Q{bits}_0"])
        return path

    def random_gguf(self, model: str, file_type: str) -> Path:
        """The file that llama-quantize would make, but for the values of its blocks."""
        path = self.folder / f"{model}-{file_type}-random.gguf"
        if not path.exists():
            quantize, source = self._find_quantize(), self._bf16_gguf(model)
            with making(path) as partial:
                _run_module("make_random_gguf", quantize, source, partial, file_type, needs=("gguf",))
        return path

    def _bf16_gguf(self, model: str) -> Path:
        path = self.folder / f"{model}.gguf"
        if not path.exists():
            checkpoint = self.checkpoint(model)
            with making(path) as partial:
                _run_module("make_gguf", checkpoint, partial, needs=("gguf",))
        return path

    def _find_quantize(self) -> str:
        # PATH comes first: a fork may choose other formats for some tensors than llama.cpp does.
        found = shutil.which("llama-quantize") or (self.peer_bin and shutil.which(self.peer_bin / "llama-quantize"))
        if not found:
            raise BenchmarkError("The peers' files need llama-quantize. Put it on PATH, or in the --peer-bin folder.")
        return str(found)


@contextmanager
def making(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes its real name only once it is whole."""
    log.info("Making %s", path)
    staging = path.with_name(f"{path.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging / path.name
        path.unlink(missing_ok=True)  # a link whose target has gone
        (staging / path.name).rename(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _download(repo_id: str, link: Path) -> None:
    try:
        snapshot = snapshot_download(repo_id, allow_patterns=["*.json", "model.safetensors", "merges.txt"])
    except Exception as error:  # the hub's errors share no base class
        raise BenchmarkError(f"Cannot download {repo_id}: {error}") from None
    link.symlink_to(Path(snapshot).absolute())


def _run_module(name: str, *arguments: Path | str, needs: tuple[str, ...]) -> None:
    """In a process of its own, which keeps torch's threads and OpenMP library out of the one that is timed."""
    if missing := [package for package in needs if not importlib.util.find_spec(package)]:
        raise BenchmarkError(f"Making the models needs {', '.join(missing)}. Run: pip install '.[bench]'")
    commands.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], cwd=commands.ROOT)
