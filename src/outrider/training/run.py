"""One run of training, within its time: write the text, train, store the head, try it."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch
from xxhash import xxh3_128_hexdigest

from outrider import host
from outrider.backends.torch.backend import TorchBackend
from outrider.errors import OptionError, OutriderError, RequestError
from outrider.loading import MemoryPlan, ModelFiles, Progress
from outrider.loading.trained_head import Target, TrainedHead
from outrider.models.layers.mtp import HeadShape, head_weights
from outrider.service import Service
from outrider.sizes import format_size
from outrider.training.corpus import Corpus
from outrider.training.options import TrainingOptions
from outrider.training.prompts import GivenPrompts, InventedPrompts
from outrider.training.report import CurvePoint, Observer, Report
from outrider.training.start import open_start
from outrider.training.trainer import Trainer
from outrider.training.trial import try_head
from outrider.training.vocabulary import choose_vocabulary
from outrider.training.workspace import Record, Workspace
from outrider.training.writer import Writer, writing_options

_WRITING_SHARE = 0.41
_TRIAL_SHARE, _LONGEST_TRIAL_SECONDS = 0.08, 40
_MOST_EMPTY_REPLIES = 1024
_MOST_POINTS = 12
_FEW_STEPS = 50
_PERIODIC_SHARE = 0.04  # of the time, at most, for each of saving and evaluating
_SAVE_SECONDS = 20
_MEMORY_BYTES_PER_WEIGHT = 24  # itself, its gradient, its momentum, and copies while they are saved
_DISK_BYTES_PER_WEIGHT = 16  # a saved state, and the one that replaces it


class Run:
    """One training run, from writing the text to timing the head."""

    def __init__(
        self,
        files: ModelFiles,
        plan: MemoryPlan,
        source: GivenPrompts | InventedPrompts,
        workspace: Workspace,
        options: TrainingOptions,
    ) -> None:
        self._files, self._source = files, source
        self._workspace, self._options = workspace, options
        self._circuit = files.circuit
        self._began = self._budget = 0.0
        self._device = TorchBackend(options.device, options.threads or host.usable_cores()).device
        self._given_head = TrainedHead.read(options.start_from) if options.start_from else None
        if self._given_head:
            self._given_head.attach(files.name, self._circuit)
            if self._given_head.folder.samefile(workspace.folder):
                raise OptionError("start_from is the --out folder, so a kill could lose the head. Give another --out.")
        self._engine_options = writing_options(files, plan, source)

    def run(self, observer: Observer) -> Report:
        self._began = time.monotonic()
        with ExitStack() as opened:
            name, from_scratch = self._files.name, self._options.from_scratch
            store = opened.enter_context(self._files.checkpoint.open_tensors(self._circuit.aliases))
            start = opened.enter_context(
                open_start(name, self._circuit, store, self._given_head, from_scratch=from_scratch)
            )
            target = Target.of(name, self._circuit, store)
            settings = {"prompts": self._source.identity, "seed": self._options.seed, "first head": start.identity}
            head_size = sum(weight.size for weight in head_weights(start.shape.attach(self._circuit)))
            self._check_memory(head_size)
            record = self._workspace.begin(target, settings, self._options.minutes)
            if record.version == 1 and not start.tensors:
                start = replace(start, shape=HeadShape.for_width(self._circuit.width))
            self._began, self._budget = self._began - record.seconds, 60 * record.minutes
            observer.begin(self._budget)
            corpus = opened.enter_context(Corpus(self._workspace.text_path, self._circuit.width))
            if record.seconds:
                observer.note(f"Resuming after {record.seconds / 60:.1f} minutes, with {corpus.num_tokens:,} tokens.")
            if not (record.is_written and corpus.has_both_kinds):
                self._write(corpus, record, observer, _DISK_BYTES_PER_WEIGHT * head_size)
            counts = corpus.count_tokens(self._circuit.vocab_size)
            vocabulary = choose_vocabulary(counts, self._options.draft_vocab, start.vocabulary)
            circuit = start.shape.attach(self._circuit, vocabulary)
            observer.note(f"Training on {corpus.num_tokens:,} tokens, from {start.description}.")
            try:
                trainer = Trainer(circuit, store, start.tensors, corpus, self._device, self._options.seed)
                curve, kept, weights = self._train(trainer, record, observer, is_adapting=start.tensors is not None)
            except (MemoryError, torch.OutOfMemoryError):
                raise OutriderError(f"Training ran out of memory on {self._device}. This command resumes it.") from None
            head = TrainedHead(self._workspace.folder, target, start.shape, vocabulary, xxh3_128_hexdigest(weights))
            history = {"tokens": corpus.num_tokens, "curve": [point._asdict() for point in curve]}
            self._workspace.publish(weights, head.to_json() | {"training": history})
        del trainer, weights
        self._workspace.finish()
        observer.note(f"The head is in {head.folder}. Timing it in the engine.")
        trial, end = None, self._budget - self._trial_seconds / 4
        try:
            trial = try_head(
                self._files, self._engine_options, head.folder, corpus.held_out, lambda: self._seconds < end
            )
        except OutriderError as error:
            observer.note(f"It could not be timed. {error}")
        return Report(self._seconds / 60, corpus.num_tokens, len(vocabulary), curve, kept, trial)

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def _trial_seconds(self) -> float:
        return min(_TRIAL_SHARE * self._budget, _LONGEST_TRIAL_SECONDS)

    def _check_memory(self, head_size: int) -> None:
        """Refuses a head that cannot fit, before half the time goes on writing the text."""
        needed, available = _MEMORY_BYTES_PER_WEIGHT * head_size, host.available_memory_bytes()
        if self._device.type == "cpu" and needed > available:
            raise OutriderError(
                f"Training this model's head takes at least {format_size(needed)} of memory, "
                f"but {format_size(available)} is available."
            )

    def _write(self, corpus: Corpus, record: Record, observer: Observer, spare_bytes: int) -> None:
        room_bytes = max(0, corpus.size_bytes + self._workspace.free_bytes - spare_bytes)
        seed, limit_bytes = self._options.seed, min(self._options.disk_limit_bytes, room_bytes)
        end = self._seconds + max(0.0, _WRITING_SHARE * self._budget - record.seconds)

        def save() -> None:
            record.seconds, record.texts_begun = self._seconds, writer.num_begun
            self._workspace.save(record)

        def should_go_on() -> bool:
            observer.writing(self._seconds, corpus.num_tokens)
            if self._seconds > record.seconds + 2:
                save()
            return self._seconds < end or (not writer.has_both_kinds and writer.num_begun < _MOST_EMPTY_REPLIES)

        with Service(self._files, self._engine_options, Progress()) as service:
            observer.note(f"{service.summary}. Writing text, up to {format_size(limit_bytes)} on disk.")
            writer = Writer(service, self._source, corpus, limit_bytes, seed)
            writer.write(record.texts_begun if corpus.has_both_kinds else 0, should_go_on)
        if not corpus.has_both_kinds:
            self._workspace.finish()  # there is nothing to resume, and other settings are needed
            if writer.is_full and limit_bytes == room_bytes:
                raise OutriderError(f"The disk of {self._workspace.folder} has too little room to train on.")
            if writer.is_full:
                raise OptionError(f"disk_limit is {format_size(limit_bytes)}, which is too little to train on.")
            raise RequestError(
                "The model ends its replies at once, so there is nothing to train on. Try other --prompts."
            )
        record.is_written = True
        save()

    def _train(
        self, trainer: Trainer, record: Record, observer: Observer, *, is_adapting: bool
    ) -> tuple[list[CurvePoint], CurvePoint, bytes]:
        """Trains until the time is up. Returns the curve, and the point and the weights to keep."""
        first_weights, path = trainer.weights_file() if is_adapting else b"", self._workspace.state_path
        curve = [CurvePoint(*values) for values in trainer.restore(path)["curve"]] if path.exists() else []
        end = self._budget - self._trial_seconds

        def measure() -> None:
            shares = [round(share, 4) for share in trainer.evaluate().shares]
            loss = round(trainer.loss, 4) if trainer.steps else None
            curve.append(CurvePoint(round(self._seconds / 60, 3), trainer.steps, loss, shares))

        def save() -> None:
            self._workspace.write(path, trainer.state_file({"curve": [list(point) for point in curve]}))
            record.seconds = self._seconds
            self._workspace.save(record)

        if not curve:
            measure()
        began = 60 * curve[0].minutes
        tasks = [
            _PeriodicTask(measure, (end - began) / _MOST_POINTS),
            _PeriodicTask(save, min(_SAVE_SECONDS, self._budget / 16)),
        ]
        while self._seconds < end or not trainer.steps:
            for task in tasks:
                task.do_if_due()
            trainer.step((self._seconds - began) / (end - began) if self._seconds < end else 0)
            observer.training(self._seconds, trainer.loss, curve[-1])
        measure()
        observer.training(self._seconds, trainer.loss, curve[-1])
        if trainer.steps < _FEW_STEPS:
            observer.note("There was time for very few steps. More --minutes would give a better head.")
        if is_adapting and sum(curve[0].acceptance) > sum(curve[-1].acceptance):
            return curve, curve[0], first_weights
        return curve, curve[-1], trainer.weights_file()


class _PeriodicTask:
    """Work that recurs between steps. The slower it is, the more seldom it is done."""

    def __init__(self, work: Callable[[], None], interval_seconds: float) -> None:
        self._work, self._interval = work, interval_seconds
        self._due = time.monotonic() + interval_seconds

    def do_if_due(self) -> None:
        if (began := time.monotonic()) >= self._due:
            self._work()
            self._due = began + max(self._interval, (time.monotonic() - began) / _PERIODIC_SHARE)
