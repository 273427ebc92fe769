"""Finds the weight that each of an adapter's tensors is for, and refuses an adapter that does not fit."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import prod

from outrider.backends.sources import find_source
from outrider.checkpoints import TensorStore
from outrider.checkpoints.lora.adapter import Adapter, Update
from outrider.checkpoints.lora.config import is_among
from outrider.checkpoints.lora.store import Factors, MergedStore, Patch, Place
from outrider.checkpoints.store import Aliases
from outrider.circuit import Weight
from outrider.errors import CheckpointError

_KIMI_GATE = re.compile(r"\.f_[ab]_proj\.")  # transformers moves these, and renames the experts, as it loads them
_LAYER = re.compile(r"(.*?\.)(\d+)(\..*)")


class AdapterFit:
    """An adapter, matched with some weights, of which it needs only the names and shapes.

    A weight may be stored in several forms. The adapter knows one, and the base may have another.
    """

    def __init__(self, adapter: Adapter, model: str, weights: Iterable[Weight], aliases: Aliases) -> None:
        self._adapter, self._model, self._aliases = adapter, model, aliases
        self._weights = list(weights)
        self._forms = {name: form for weight in self._weights for form in _forms(weight) for name in form.names}
        spellings = ((other, name) for name in self._forms for other in self._spellings(name))
        self._known = dict(spellings) | {name: name for name in self._forms}
        self._members: dict[str, list[str]] = defaultdict(list)  # by module: the parameters that are targets
        for spelling in self._known if adapter.config.parameters else ():
            if is_among(spelling, adapter.config.parameters):
                self._members[spelling.rpartition(".")[0]].append(spelling)
        self.factors: dict[str, Factors] = {}  # these two are by the names of our tensors
        self.replaced: dict[str, str] = {}
        for update in adapter.updates:
            if not self._add_update(update) and not adapter.is_idle(update):
                raise self._misfit(f"it adapts {update.module!r}, which that model does not have")
        for spelling in adapter.whole:
            self._add_whole(spelling)
        self._check_depth()
        self._flip_square_stacks()

    def changes(self, weight: Weight) -> bool:
        return any(name in self.factors or name in self.replaced for form in _forms(weight) for name in form.names)

    def open(self, base: TensorStore, renamed: Mapping[str, str]) -> MergedStore:
        """The merged store, which takes over `base`. Each tensor that `renamed` names is read from another."""
        store = MergedStore(base, self._adapter, self.replaced, renamed, set(self._hidden_names()))
        try:
            for weight in filter(self.changes, self._weights):
                for patch in self._patches(weight, find_source(store, weight)):
                    store.add(patch)
        except BaseException:
            store.close()
            raise
        return store

    def _spellings(self, name: str) -> Iterator[str]:
        for prefix, other in self._aliases:
            is_tying = ("lm_head" in prefix) != ("lm_head" in other) and "embed" in prefix + other
            if name.startswith(prefix) and not is_tying:
                yield other + name.removeprefix(prefix)
        yield _KIMI_GATE.sub(r".forget_gate\g<0>", name).replace(".block_sparse_moe.", ".mlp.")

    def _add_whole(self, spelling: str) -> None:
        if (name := self._known.get(spelling)) is None:
            raise self._misfit(f"it has the tensor {spelling!r}, which that model does not read")
        self.replaced[name] = self._adapter.whole[spelling]
        shape, expected = self._adapter.shapes[self.replaced[name]], self._forms[name].shape
        if shape != expected:
            is_resized = re.search("embed|lm_head", name) and shape[1:] == expected[1:]
            advice = (
                ". An adapter that adds tokens must be merged with PEFT, and saved as a model" if is_resized else ""
            )
            raise self._misfit(f"its {spelling!r} has shape {list(shape)}, and the model's {list(expected)}{advice}")

    def _add_update(self, update: Update) -> bool:
        config, spelling, target = self._adapter.config, f"{update.module}.weight", update.module
        members = sorted(self._members.get(update.module, ()), key=lambda name: "down_proj" not in name)
        if update.nesting < len(members):
            spelling = target = members[update.nesting]
        if (name := self._known.get(spelling)) is None:
            return False
        form, shapes = self._forms[name], self._adapter.shapes
        a, b, count = shapes[update.a], shapes[update.b], prod(form.shape[:-2])
        if len(a) != 2 or len(b) != 2 or not a[0] or a[0] != b[1]:
            raise self._misfit(f"the factors of {update.module!r} are no pair of matrices, but {list(a)} and {list(b)}")
        product, expected = (b[0], a[1]), form.shape[-2:]
        # For a stack, PEFT has not always taken the same axis as the inputs.
        is_flipped = update.is_embedding or (count > 1 and (form.transposed or product != expected))
        if a[0] % count or (product[::-1] if is_flipped else product) != expected:
            raise self._misfit(
                f"its {update.module!r} is {product[0]} by {product[1]}, and the model's has shape {list(form.shape)}"
            )
        if update.magnitude and (is_flipped or prod(shapes[update.magnitude]) != expected[0]):
            raise self._unread_dora(update)
        self.factors[name] = Factors(update, form.shape, config.scale(target, a[0] // count), is_flipped)
        return True

    def _flip_square_stacks(self) -> None:
        """A square stack's shapes do not show which axis PEFT took as the inputs, but the other stacks' do."""
        stacks = {n: each for n, each in self.factors.items() if len(each.shape) > 2 and not self._forms[n].transposed}
        if any(factors.is_flipped for factors in stacks.values()):
            square = (name for name, factors in stacks.items() if factors.shape[-2] == factors.shape[-1])
            self.factors |= {name: replace(stacks[name], is_flipped=True) for name in square}

    def _check_depth(self) -> None:
        """A shallower model of the same width has the same shapes, so only the layers that it lacks give it away."""
        modules = self._adapter.config.modules
        adapted = [match for name in self.factors if (match := _LAYER.fullmatch(name))]
        kinds, last = {(match[1], match[3]) for match in adapted}, max((int(match[2]) for match in adapted), default=0)
        for name in self._forms if modules else ():
            match = _LAYER.fullmatch(name)
            is_beyond = match and int(match[2]) > last and (match[1], match[3]) in kinds
            if is_beyond and name not in self.replaced and is_among(name.removesuffix(".weight"), modules):
                raise self._misfit(f"it is for every layer, but has nothing for {name!r}")

    def _hidden_names(self) -> Iterator[str]:
        for forms in map(_forms, self._weights):
            if whole := next((form for form in forms if all(name in self.replaced for name in form.names)), None):
                yield from (name for form in forms for name in form.names if form.name != whole.name)

    def _patches(self, weight: Weight, stored: Weight) -> Iterator[Patch]:
        for form in _forms(weight):
            for member in range(weight.stack_size or 1):
                if factors := self.factors.get(form.name.format(member)):
                    if factors.update.magnitude and form.transposed != stored.transposed:
                        raise self._unread_dora(factors.update)
                    yield Patch(factors, _place(form, member), _place(stored, member))

    def _unread_dora(self, update: Update) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self._adapter.name} has DoRA in {update.module!r}, but only a linear layer's is read."
        )

    def _misfit(self, cause: str) -> CheckpointError:
        base = self._adapter.config.base_model
        origin = f" It was trained on {base:.200}." if base else ""
        return CheckpointError(f"The adapter {self._adapter.name} does not fit {self._model}: {cause}.{origin}")


def _forms(weight: Weight) -> tuple[Weight, ...]:
    return weight, *weight.alternatives


def _place(form: Weight, member: int) -> Place:
    first = member * prod(form.shape[:-1]) // form.stack_size if form.stack_size and not form.is_split else 0
    rows = tuple(range(first + part.start, first + part.stop, part.step) for part in form.row_ranges)
    return Place(form.name.format(member), rows, form.columns, form.transposed)
