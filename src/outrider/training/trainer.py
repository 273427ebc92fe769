"""Steps of training, and the state that lets them be taken up again."""

import io
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from outrider.checkpoints import TensorStore
from outrider.circuit import Circuit
from outrider.errors import CheckpointError
from outrider.training.acceptance import DEPTH, Acceptance
from outrider.training.batches import shuffled_batches
from outrider.training.corpus import Corpus
from outrider.training.evaluation import evaluate
from outrider.training.first_weights import new_tensors
from outrider.training.head import Head, Tables, stored_tensors
from outrider.training.loss import Distillation
from outrider.training.optimiser import Optimiser

_BATCH_ROWS = 1024
_SAMPLE_ROWS = 16384
_RATE, _ADAPTING_RATE = 0.01, 0.002
_WARM_UP_STEPS = 10
_DECAY_SHARE = 0.7  # of the time, at its end
_LOSS_MEMORY_STEPS = 16


class Trainer:
    """Trains a head on a corpus, a batch at a time."""

    def __init__(
        self,
        circuit: Circuit,
        target: TensorStore,
        start: TensorStore | None,
        corpus: Corpus,
        device: torch.device,
        seed: int,
    ) -> None:
        """`circuit` has the head, with its vocabulary. `start` holds the head's first tensors."""
        self._circuit, self._corpus, self._device, self._seed = circuit, corpus, device, seed
        counts = corpus.count_tokens(circuit.vocab_size)
        known = np.unique(
            np.hstack([np.flatnonzero(counts), circuit.draft_vocabulary, *(t.tokens for t in corpus.held_out)])
        )
        generator = torch.Generator().manual_seed(seed)
        sample = next(shuffled_batches(corpus, _SAMPLE_ROWS, random.Random(seed), device))
        tables = Tables.read(circuit, target, known.tolist(), device)
        tensors = stored_tensors(circuit, start) if start else new_tensors(circuit, sample, tables, generator)
        self._head = Head(circuit, tensors, tables, _fast_dtype(device))
        self._loss = Distillation(self._head, torch.from_numpy(counts[known]), sample.after, generator)
        self._optimiser = Optimiser(self._head.tensors, self._head.dtype)
        self._batches = shuffled_batches(corpus, _BATCH_ROWS, random.Random(seed), device)
        self._rate = _ADAPTING_RATE if start else _RATE
        self.steps, self.loss = 0, 0.0

    def step(self, progress: float) -> None:
        """Trains on one batch. `progress` is the share of the training time that has gone."""
        loss = self._loss.backward(next(self._batches))
        if not math.isfinite(loss):
            raise CheckpointError("The loss is not finite. The weights of the model or the head may be damaged.")
        self.steps += 1
        self._optimiser.step(self._rate * min(self.steps / _WARM_UP_STEPS, 1, max(1 - progress, 0) / _DECAY_SHARE))
        self.loss += (loss - self.loss) / min(self.steps, _LOSS_MEMORY_STEPS)

    def evaluate(self) -> Acceptance:
        return Acceptance.of_runs(evaluate(self._head, self._corpus, self._circuit.draft_vocabulary, DEPTH), DEPTH)

    def weights_file(self) -> bytes:
        return save({name: tensor.detach().cpu().bfloat16() for name, tensor in self._head.tensors.items()})

    def state_file(self, notes: Mapping[str, Any]) -> memoryview:
        """All that `restore` needs, as a file's bytes. `notes` are plain values, which it gives back."""
        state = {"tensors": self._head.tensors, "optimiser": self._optimiser.state(), "notes": notes}
        torch.save(state | {"steps": self.steps, "loss": self.loss}, file := io.BytesIO())
        return file.getbuffer()

    def restore(self, path: Path) -> dict[str, Any]:
        try:
            state = torch.load(path, self._device, weights_only=True)
            with torch.no_grad():
                for name, tensor in self._head.tensors.items():
                    tensor.copy_(state["tensors"][name])
            self._optimiser.restore(state["optimiser"])
            self.steps, self.loss, notes = state["steps"], state["loss"], dict(state["notes"])
        except Exception:  # torch's errors for a bad file share no base class
            raise CheckpointError(f"{path} is damaged. Delete it, to train again from the same text.") from None
        self._batches = shuffled_batches(
            self._corpus, _BATCH_ROWS, random.Random(self._seed + self.steps), self._device
        )
        return notes


def _fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it. Elsewhere torch emulates it, far slower than f32."""
    if device.type == "cpu":
        has_bf16 = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
    else:
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32
