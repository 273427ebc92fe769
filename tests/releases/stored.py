"""The files that a release stores: cache folders, exported prefixes, a trained head and an unfinished run.

Stored state serves only the kernel set that made it, so all of this runs on the portable one.
"""

import json
import shutil
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from outrider import LLM, SamplingParams
from tests.releases.bits import SIZES, digest
from tests.releases.command import outrider, running
from tests.releases.models import token_ids, write_model


class Scenario(NamedTuple):
    """A model and a prompt whose state is stored."""

    model: str
    prompt: str | list[int]
    options: dict
    cache_salt: str | None = None
    has_trained_head: bool = False


_CODE = "import os\nimport sys\n\n\ndef read(path):\n    with open(path) as file:\n        return file.read()\n\n\n"
_SMALL_STATE = {"kv_cache_dtype": "q8", "ssm_h_storage": "bf16"}
SCENARIOS = {
    "hybrid": Scenario("tiny", 2 * _CODE + "class Error(Exception):\n", {"speculate": "mtp", **_SMALL_STATE}),
    "plain": Scenario("llama", token_ids(70), {"speculate": "off"}, cache_salt="pepper"),
    "latent": Scenario("kimi-linear", token_ids(40), {"speculate": "off", "weights": "q4", "kv_cache_dtype": "q8"}),
    "trained-head": Scenario("narrow", token_ids(40), {"speculate": "mtp"}, has_trained_head=True),
}


def load(scenario, models, files, **options):
    """`files` is the folder that `write_files` filled."""
    if scenario.has_trained_head:
        options["draft_head"] = files / "head"
    return LLM(write_model(models, scenario.model), **SIZES, draft_tokens=3, **scenario.options, **options)


def generate(llm, scenario):
    params = SamplingParams(temperature=0, max_tokens=48, ignore_eos=True, logprobs=0, cache_salt=scenario.cache_salt)
    [result] = llm.generate(scenario.prompt, params)
    return {
        "tokens": digest(result.token_ids),
        "logprobs": digest(result.logprobs),
        "cached_tokens": result.stats.cached_tokens,
        "drafted_by_depth": result.stats.drafted_by_depth,
        "accepted_by_depth": result.stats.accepted_by_depth,
    }


def resume(models, files, scratch):
    """Finishes a copy of the run. It has no time left, so the head must be the saved state's, with no further step."""
    folder = shutil.copytree(files / "run", scratch / "resumed")
    outrider(*_training(models, folder, scratch), "--minutes", 0.001)
    head = json.loads((folder / "head.json").read_text())
    return {
        "tokens": head["training"]["tokens"],
        "steps": head["training"]["curve"][-1]["steps"],
        "checksum": head["checksum"],
        "vocabulary": head["vocabulary"],
    }


def write_files(models, files, scratch):
    """Gives what the tests should later observe."""
    with chdir(models):  # a head keeps its model's path as it was typed
        outrider(*_training(Path(), files / "head", scratch), "--minutes", 0.4, "--disk-limit", "1MiB")
        with running(*_training(Path(), files / "run", scratch), "--minutes", 1, "--disk-limit", "128KiB") as process:
            while not (files / "run/unfinished/state.pt").exists():
                assert process.poll() is None, "The run ended before it saved its state."
                time.sleep(0.1)
    expected = {"run": resume(models, files, scratch), "scenarios": {}}
    assert expected["run"]["steps"] > 1, "A run that starts again would take as many steps."

    for name, scenario in SCENARIOS.items():
        with load(scenario, models, files, cache_dir=files / name / "cache") as llm:
            blob = llm.export_prefix(scenario.prompt, cache_salt=scenario.cache_salt)
        (files / name / "prefix.blob").write_bytes(blob)
        with load(scenario, models, files) as llm:
            llm.import_prefix(blob, cache_salt=scenario.cache_salt)
            expected["scenarios"][name] = generate(llm, scenario)
    return expected


def _training(models, out, scratch):
    prompts, ids = scratch / "prompts.jsonl", token_ids(400)
    prompts.write_text("".join(json.dumps({"prompt": ids[first : first + 10]}) + "\n" for first in range(0, 400, 10)))
    return "train-head", write_model(models, "narrow"), "--out", out, "--prompts", prompts, "--threads", 1
