"""llama.cpp, through the low-level `llama_decode` of the llama-cpp-python package. Nothing is sampled."""

import ctypes
import logging
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import llama_cpp

from benchmarks import commands
from benchmarks.engines import FLASH_ATTENTION, Run, Timer
from benchmarks.errors import BenchmarkError
from benchmarks.work_dir import WorkDir
from benchmarks.works import KV_TYPE, MEMORY, PREFILL_CHUNK_TOKENS, Steps, Work


class Binding:
    name = "llama-cpp-python"

    def __init__(self, work_dir: WorkDir, threads: int) -> None:
        self._work_dir, self._threads = work_dir, threads
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
        llama_cpp.llama_backend_init()
        features = llama_cpp.llama_print_system_info().decode().replace(" = 1", "").replace(" |", "")
        self.version = f"{llama_cpp.__version__}, {' '.join(features.removeprefix('CPU :').split())}"

    def prepare(self, model: str, bits: int) -> None:
        self._work_dir.gguf(model, bits)

    def timers(self, model: str, bits: int, work: Work, stack: ExitStack) -> Mapping[str, Timer]:
        if not isinstance(work, Steps):
            return {}  # the package has no llama-server
        loaded = _load(self._work_dir.gguf(model, bits), stack)

        def timer(flash: bool) -> Timer:
            context = cache(lambda: stack.enter_context(closing(_Context(loaded, work, self._threads, flash))))
            return lambda _: Run(
                work.timed_tokens, context().time_decode() if work.decode_steps else context().time_prefill()
            )

        return {name: timer(flash) for name, flash in FLASH_ATTENTION.items()}

    def command(self, model: str, bits: int) -> list[object]:
        return commands.python_call(f"{__name__}:fill_memory", self._work_dir.gguf(model, bits), self._threads)


def fill_memory(file: str, threads: str) -> None:
    llama_cpp.llama_backend_init()
    with ExitStack() as stack:
        context = stack.enter_context(closing(_Context(_load(Path(file), stack), MEMORY, int(threads), flash=True)))
        context.time_prefill()
        context.time_steps()


def _load(file: Path, stack: ExitStack) -> llama_cpp.llama_model_p:
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = 0
    loaded = llama_cpp.llama_model_load_from_file(os.fsencode(file), params)
    if not loaded:
        raise BenchmarkError(f"llama-cpp-python cannot load {file}. Delete the file to have it made again.")
    stack.callback(llama_cpp.llama_model_free, loaded)
    return loaded


class _Context:
    def __init__(self, model: llama_cpp.llama_model_p, work: Steps, threads: int, flash: bool) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = work.num_seqs * work.length_tokens
        params.n_seq_max = work.num_seqs
        params.n_batch = params.n_ubatch = PREFILL_CHUNK_TOKENS
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = getattr(llama_cpp, f"GGML_TYPE_{KV_TYPE.upper()}")
        params.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        handle = llama_cpp.llama_init_from_model(model, params)
        if not handle:
            raise BenchmarkError(f"llama-cpp-python cannot make a context for {work}.")
        self.work, self._handle, self._tokens = work, handle, work.tokens()
        self._batch = llama_cpp.llama_batch_init(PREFILL_CHUNK_TOKENS, 0, 1)
        self._prompt_states: list[ctypes.Array[ctypes.c_uint8]] = []

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)

    def time_prefill(self) -> float:
        self._clear()
        length, seconds = self.work.prompt_tokens, 0.0
        for seq in range(self.work.num_seqs):
            for start in range(0, length, PREFILL_CHUNK_TOKENS):
                end = min(start + PREFILL_CHUNK_TOKENS, length)
                seconds += self._step([(seq, position) for position in range(start, end)])
        return seconds

    def time_decode(self) -> float:
        """The prompts are computed once. Later runs start from a copy of their state."""
        seqs = range(self.work.num_seqs)
        if self._prompt_states:
            self._clear()
            for seq, state in enumerate(self._prompt_states):
                if not llama_cpp.llama_state_seq_set_data(self._handle, state, len(state), seq):
                    raise BenchmarkError("llama-cpp-python cannot restore a prompt's state.")
        else:
            self.time_prefill()
            self._prompt_states = [self._save(seq) for seq in seqs]
        return self.time_steps()

    def time_steps(self) -> float:
        positions = range(self.work.prompt_tokens, self.work.length_tokens)
        return sum(self._step([(seq, position) for seq in range(self.work.num_seqs)]) for position in positions)

    def _step(self, rows: list[tuple[int, int]]) -> float:
        """Feeds (sequence, position) pairs. Filling the batch from Python is not timed."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (seq, position) in enumerate(rows):
            batch.token[row], batch.pos[row] = self._tokens[seq][position], position
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, seq
            batch.logits[row] = position >= self.work.prompt_tokens - 1
        began = time.perf_counter()
        status = llama_cpp.llama_decode(self._handle, batch)
        llama_cpp.llama_synchronize(self._handle)
        seconds = time.perf_counter() - began
        if status:
            raise BenchmarkError(f"llama_decode returned {status} in {self.work}.")
        return seconds

    def _save(self, seq: int) -> ctypes.Array[ctypes.c_uint8]:
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self._handle, seq))()
        if not llama_cpp.llama_state_seq_get_data(self._handle, state, len(state), seq):
            raise BenchmarkError("llama-cpp-python cannot save a prompt's state.")
        return state

    def _clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._handle), True)
