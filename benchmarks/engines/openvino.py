"""OpenVINO GenAI, from an environment of its own. It has telemetry, so none of its processes gets a network."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import commands
from benchmarks.engines import Run, Timer
from benchmarks.errors import BenchmarkError
from benchmarks.work_dir import HUB_MODELS, WorkDir, making
from benchmarks.works import MEMORY, PREFILL_CHUNK_TOKENS, Agent, Edits, Steps, Work

_WORKER = Path(__file__).with_name("openvino_worker.py")
_VERSION = "from importlib.metadata import version; print(version('openvino-genai'), version('optimum-intel'))"
_EXPORTS = {8: ["int8"], 4: ["int4", "--group-size-fallback", "adjust"]}  # 128 does not divide SmolLM2's rows
_LOOKUPS = ((8, 3), (16, 3), (32, 4))  # the deepest draft, and the longest n-gram

Json = dict[str, Any]
Ask = Callable[..., Json]  # takes prompts, and options of `generate`


class Setting(NamedTuple):
    properties: Json
    is_gguf: bool = False
    drafting: tuple[int, int] | None = None


_PAGED = {"paged": Setting({}), "paged, f16 KV": Setting({"KV_CACHE_PRECISION": "f16"})}
_STATEFUL = {"stateful": Setting({"ATTENTION_BACKEND": "SDPA"})}
_INPUTS = {
    "paged, inputs in groups of 128": Setting({"DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}),
    "paged, float inputs": Setting({"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}),
}


class OpenVino:
    name = "OpenVINO GenAI"

    def __init__(self, environment: Path, work_dir: WorkDir, threads: int) -> None:
        self._programs, self._work_dir, self._threads = environment / "bin", work_dir, threads
        if not (self._programs / "optimum-cli").is_file():
            raise BenchmarkError(
                f"{environment} has no bin/optimum-cli. --openvino takes a virtual environment that has "
                "openvino-genai, optimum-intel, nncf and torch 2.13."
            )
        genai, exporter = commands.run(self._command("python", "-c", _VERSION)).stdout.split()
        self.version = f"{genai}, with models from optimum-intel {exporter}"

    def prepare(self, model: str, bits: int) -> None:
        self._exported(model, bits)
        if model in HUB_MODELS:
            self._work_dir.gguf(model, bits)

    def timers(self, model: str, bits: int, work: Work, stack: ExitStack) -> Mapping[str, Timer]:
        """One setting is loaded at a time, as they would not all fit in memory."""
        current = stack.enter_context(ExitStack())
        loaded: dict[str, Ask] = {}
        sessions = count()

        def timer(name: str, setting: Setting, work: Work) -> Run:
            if name not in loaded:
                loaded.clear()
                current.close()
                ask = _start(self._worker(model, bits, setting, work), current)
                _warm_up(ask, work, setting)
                loaded[name] = ask
            if isinstance(work, Steps):
                return _time_steps(loaded[name], work)
            if isinstance(work, Agent):
                return _time_agent(loaded[name], work, next(sessions))
            return _time_edits(loaded[name], work.requests(self._work_dir.checkpoint(model)), setting)

        return {name: partial(timer, name, setting) for name, setting in _settings(model, work).items()}

    def command(self, model: str, bits: int) -> list[object]:
        request = {"prompts": MEMORY.prompts(), "max_new_tokens": MEMORY.decode_steps + 1, "ignore_eos": True}
        return [*self._worker(model, bits, Setting({}), MEMORY), json.dumps(request)]

    def _exported(self, model: str, bits: int) -> Path:
        path = self._work_dir.folder / f"{model}-openvino-int{bits}"
        if not path.exists():
            source = "--model", self._work_dir.checkpoint(model), "--task", "text-generation-with-past"
            with making(path) as partial_path:
                export = "export", "openvino", *source, "--weight-format", *_EXPORTS[bits], partial_path
                commands.run(self._command("optimum-cli", *export))
        return path

    def _worker(self, model: str, bits: int, setting: Setting, work: Work) -> list[object]:
        properties = setting.properties | {"INFERENCE_NUM_THREADS": self._threads}
        setup = {
            "properties": properties | ({"prompt_lookup": True} if setting.drafting else {}),
            "keeps_prompts": isinstance(work, Agent) or (isinstance(work, Steps) and work.keeps_prompt),
            "step_tokens": PREFILL_CHUNK_TOKENS,
        }
        file = self._work_dir.gguf(model, bits) if setting.is_gguf else self._exported(model, bits)
        return self._command("python", "-P", _WORKER, file, json.dumps(setup))

    def _command(self, program: str, *arguments: object) -> list[object]:
        """Its telemetry's files go to a home of its own."""
        home = self._work_dir.folder / "openvino-home"
        home.mkdir(parents=True, exist_ok=True)
        settings = "-u", "PYTHONPATH", f"HOME={home}", "HF_HUB_OFFLINE=1"
        return commands.without_network(["env", *settings, self._programs / program, *arguments])


def _settings(model: str, work: Work) -> dict[str, Setting]:
    """Each differs from the defaults in one way. It reads only plain models from GGUF files."""
    if isinstance(work, Edits):
        return {f"lookup of {most}-grams, to {depth}": Setting({}, drafting=(depth, most)) for depth, most in _LOOKUPS}
    if isinstance(work, Agent):
        return _PAGED | _INPUTS
    gguf = {"paged, GGUF": Setting({}, is_gguf=True)} if model in HUB_MODELS else {}
    return _PAGED | _STATEFUL | _INPUTS | gguf


def _start(command: list[object], stack: ExitStack) -> Ask:
    words, log = [str(word) for word in command], stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    process = subprocess.Popen(words, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
    stack.enter_context(process)
    stack.callback(process.kill)

    def ask(prompts: list[list[int]], **options: Any) -> Json:
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(json.dumps({"prompts": prompts, **options}).encode() + b"\n")
            return json.loads(process.stdout.readline())
        except (OSError, ValueError):
            process.kill()
            log.seek(0)
            raise commands.failure(words, "gave no answer", log.read().decode(errors="replace")) from None

    return ask


def _warm_up(ask: Ask, work: Work, setting: Setting) -> None:
    """It compiles kernels for each shape that it meets."""
    if isinstance(work, Steps):
        prompts = [prompt[:PREFILL_CHUNK_TOKENS] for prompt in work.prompts()]
    else:
        prompts = [list(range(100, 116))]
    ask(prompts, max_new_tokens=3, ignore_eos=True, **_drafting(setting))


def _drafting(setting: Setting) -> Json:
    if not setting.drafting:
        return {}
    depth, longest = setting.drafting
    return {"num_assistant_tokens": depth, "max_ngram_size": longest}


def _time_steps(ask: Ask, work: Steps) -> Run:
    length = work.decode_steps + 1
    done = ask(work.prompts(), max_new_tokens=length, ignore_eos=True)
    if done["lengths"] != [length] * work.num_seqs or done["steps"] != length:
        raise BenchmarkError(f"OpenVINO did other work than {work}: {done}.")
    return Run(work.timed_tokens, done["decode_seconds" if work.decode_steps else "seconds"])


def _time_edits(ask: Ask, requests: list[tuple[list[int], int]], setting: Setting) -> Run:
    answers = [ask([prompt], max_new_tokens=most, **_drafting(setting)) for prompt, most in requests]
    generated, steps = sum(done["lengths"][0] for done in answers), sum(done["steps"] for done in answers)
    seconds = sum(done["decode_seconds"] for done in answers)
    return Run(generated - len(answers), seconds, {"generated": generated, "accepted": generated - steps})


def _time_agent(ask: Ask, work: Agent, session: int) -> Run:
    """It has no server, so its time has no HTTP in it."""
    answers = [ask([prompt], max_new_tokens=work.answer_tokens, ignore_eos=True) for prompt in work.prompts(session)]
    if any(done["lengths"] != [work.answer_tokens] for done in answers):
        raise BenchmarkError(f"OpenVINO did other work than {work}: {answers}.")
    generated = work.turns * work.answer_tokens
    return Run(generated, sum(done["seconds"] for done in answers), {"generated": generated})
