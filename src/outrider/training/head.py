"""A head's tensors while it trains, and what it needs of the frozen target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from outrider.backends.sources import read_rows
from outrider.backends.torch.uncached import Uncached
from outrider.checkpoints import TensorStore
from outrider.circuit import Circuit, Transform, Weight
from outrider.circuit.weights import as_ranges
from outrider.models.layers.mtp import HEAD, head_weights
from outrider.training.batches import Rows

_FIXED = (HEAD["token_norm"].path, HEAD["hidden_norm"].path)  # they standardise an induction head's inputs


@dataclass(frozen=True)
class Tables:
    """The target's embedding and LM head, for only the tokens that training meets. A place is a row of theirs."""

    places: Tensor  # by token id
    embedding: Tensor
    lm_head: Tensor  # times the gain of the logits
    logit_cap: float | None

    @classmethod
    def read(cls, circuit: Circuit, store: TensorStore, tokens: Sequence[int], device: torch.device) -> "Tables":
        """Reads the rows of `tokens`, which ascend."""

        def table(weight: Weight) -> Tensor:
            values = read_rows(store.read, replace(weight, rows=as_ranges(tokens)), 0, len(tokens))
            return torch.from_numpy(values).to(device)

        places = torch.zeros(circuit.vocab_size, dtype=torch.long)
        places[list(tokens)] = torch.arange(len(tokens))
        lm_head, cap = table(circuit.lm_head) * circuit.logit_gain, circuit.logit_cap
        # Without their mean, uncapped rows give the same probabilities, from logits that lose less to bf16.
        lm_head = lm_head if cap else lm_head - lm_head.mean(0)
        return cls(places.to(device), table(circuit.embedding), lm_head, cap)


class Head:
    """A draft head's trainable tensors."""

    def __init__(self, circuit: Circuit, tensors: Mapping[str, Tensor], tables: Tables, dtype: torch.dtype) -> None:
        """`tensors` are as a checkpoint stores them. Matrices are multiplied in `dtype`."""
        self.tensors = {
            name: tensor.to(tables.places.device).requires_grad_(not name.startswith(_FIXED))
            for name, tensor in tensors.items()
        }
        self.tables, self.dtype = tables, dtype
        self._circuit = circuit

    def chains(self, rows: Rows) -> "Chains":
        assert self._circuit.draft
        embedding, places = self.tables.embedding, self.tables.places
        weights = {weight: self._as_used(weight) for weight in head_weights(self._circuit)}
        executable = Uncached(self._circuit.draft, weights | {self._circuit.embedding: embedding})
        hidden = rows.before
        if self._circuit.draft_width > self._circuit.width:
            hidden = torch.cat([hidden, embedding[places[rows.tokens_before]]], 1)
        return Chains(executable, rows, places[rows.tokens], hidden)

    def _as_used(self, weight: Weight) -> Tensor:
        tensor = self.tensors[weight.name]
        if tensor.dim() == 2:
            tensor = tensor.to(self.dtype)
        if weight.rows:
            tensor = tensor[[row for rows in weight.rows for row in rows]]
        return 1 + tensor if weight.transform is Transform.ONE_PLUS else tensor


class Chains:
    """A draft from every row at once, a depth at a time, as the engine makes them.

    A draft's first row reads the target's hidden state, and each later one the head's own output. It sees the first
    rows up to its own, and its own later ones. Its tokens are the text's, as only a draft that is right goes on.
    """

    def __init__(self, executable: Uncached, rows: Rows, places: Tensor, hidden: Tensor) -> None:
        """`hidden` is what the first depth reads."""
        self._executable, self._rows, self.places = executable, rows, places
        device = places.device
        self.starts = torch.arange(len(places), device=device)  # each draft's first row
        self.depth = 0
        self._ends = torch.tensor(rows.lengths, device=device).cumsum(0)
        self._hidden = hidden
        self._keys: list[Sequence[Tensor]] = []  # by depth and text: the starts of the drafts that made them

    @property
    def rows(self) -> Tensor:
        """Where each draft now stands. One that has run off its text stays on the last row."""
        return torch.minimum(self.starts + self.depth, self._ends[self._texts] - 1)

    def has_rows_ahead(self, count: int) -> Tensor:
        return self.starts + self.depth + count < self._ends[self._texts]

    def run(self) -> Tensor:
        """The head's hidden states at `rows`."""
        self._keys.append(self.starts.split(self._texts.bincount(minlength=len(self._ends)).tolist()))
        masks = []
        for first, *later in zip(*self._keys, strict=True):
            own = (later or [first])[-1][:, None]
            masks.append(torch.cat([first <= own, *(keys == own for keys in later)], 1))
        rows = self.rows
        self._hidden = self._executable.run(self.places[rows], self._rows.positions[rows], self._hidden, masks)
        return self._hidden[:, : self._rows.after.shape[1]]

    def go_on(self, kept: Tensor) -> None:
        """Takes the drafts at these ascending indices one depth further."""
        self.starts, self._hidden, self.depth = self.starts[kept], self._hidden[kept], self.depth + 1

    @property
    def _texts(self) -> Tensor:
        return torch.bucketize(self.starts, self._ends, right=True)


def stored_tensors(circuit: Circuit, store: TensorStore) -> dict[str, Tensor]:
    for weight in head_weights(circuit):
        store.check(weight.name, weight.shape)
    return {weight.name: torch.from_numpy(np.array(store.read(weight.name))) for weight in head_weights(circuit)}
