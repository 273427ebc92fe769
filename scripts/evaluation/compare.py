"""The work of scripts/check-evaluation. Its arguments are the folder that has the harness, and the models."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from outrider.loading import ModelFiles
from tests.server.running import command

MOST_ERROR = 1e-3
FLAGS = ("--weights=f32", "--kv-cache-dtype=f32", "--max-context=512", "--threads=1")
WAYS = ({"num_concurrent": 1, "batch_size": 1}, {"num_concurrent": 16, "batch_size": 1}, {"batch_size": 16})
TASK = {
    "task": "questions",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(Path(__file__).with_name("questions.jsonl"))}},  # model-written
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


def evaluate(kind: str, batch_size: int = 1, **settings: Any) -> tuple[np.ndarray, float]:
    """Each choice's log-likelihood and whether it is greedy, as [questions, choices, 2], and the accuracy."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    how = {"batch_size": batch_size, "bootstrap_iters": 0, "task_manager": TaskManager(include_defaults=False)}
    found = simple_evaluate(kind, settings, [dict(TASK)], **how, device="cpu" if kind == "hf" else None)
    samples = sorted(found["samples"]["questions"], key=lambda sample: sample["doc_id"])
    return np.array([sample["filtered_resps"] for sample in samples], float), found["results"]["questions"]["acc,none"]


def check(model: str) -> bool:
    folder = str(ModelFiles(model).checkpoint.folder)
    expected, accuracy = evaluate("hf", pretrained=folder, dtype="float32")
    print(f"{model}: {len(expected)} questions, accuracy {accuracy:.3f} through transformers")
    runs = []
    for way in WAYS:  # each on a new server, so that it finds nothing in the cache
        with command(*FLAGS, model=model) as (_, server):
            scores, accuracy = evaluate(
                "local-completions", model=folder, base_url=f"{server.url}/v1/completions", **way
            )
            sent, cached = server.metric("prompt_tokens_total"), server.metric("cached_tokens_total")
        print(f"  {way}: accuracy {accuracy:.3f}; computed {sent - cached:.0f} of {sent:.0f} prompt tokens")
        runs.append(scores)
    is_repeatable = all((run == runs[0]).all() for run in runs)
    chooses_alike = (runs[0][..., 0].argmax(1) == expected[..., 0].argmax(1)).all()
    error = np.abs(runs[0] - expected).max()
    print(f"  the same scores each way: {is_repeatable}; transformers' choices: {chooses_alike}, within {error:.1e}")
    return bool(is_repeatable and chooses_alike and error < MOST_ERROR)


if __name__ == "__main__":
    sys.path.append(sys.argv[1])  # last, so that torch and transformers keep the packages that they were installed with
    results = [check(model) for model in sys.argv[2:]]
    sys.exit(not all(results))
