"""The threads that run kernels: their stacks, and how they share work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.random_model import KERNEL_FAMILIES

ROOT = Path(__file__).parents[1]

# A stack that overflows ends the process. Each size is tried on a new thread, which steps the engines itself.
ON_EACH_STACK = """
import sys, threading
from outrider import SamplingParams
from tests.support.stepping import Job, open_service, run_jobs

services = [open_service(model, threads=2, prefix_cache=False) for model in sys.argv[1:]]
jobs, answers = [Job([1, 2, 3, 4, 5], SamplingParams(max_tokens=2, temperature=0))], []

def answer():
    answers.append([run_jobs(service, jobs)[0].token_ids for service in services])

answer()
for kib in range(128, 1100, 32):
    threading.stack_size(kib << 10)
    thread = threading.Thread(target=answer)
    thread.start()
    thread.join()
print(answers.count(answers[0]))
"""


def test_kernels_run_whatever_the_stack_of_a_python_thread_or_the_systems_default(random_models, isa):
    """glibc gives a new thread as much stack as the limit, so a low one stands in for macOS and musl."""
    limit = ["sh", "-c", 'ulimit -s 256 && exec "$@"', "sh"] if sys.platform == "linux" else []
    command = [*limit, sys.executable, "-c", ON_EACH_STACK, *(random_models[family] for family in KERNEL_FAMILIES)]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (child.returncode, child.stdout.strip()) == (0, "32"), child.stderr


def test_a_thread_on_a_slow_core_keeps_only_the_task_that_it_has_begun(tmp_path):
    if not (compiler := shutil.which(os.environ.get("CXX", "c++"))):
        pytest.skip("needs a C++ compiler")
    sources = ["tests/fixtures/slow_core.cpp", "native/thread_pool.cpp", "native/system_thread.cpp"]
    whole = "".join(f'#include "{source}"\n' for source in sources)  # as one file, the headers are read once
    flags = ["-std=c++17", "-pthread", "-I.", "-Inative", "-o", tmp_path / "trial"]
    subprocess.run([compiler, *flags, "-xc++", "-"], input=whole, text=True, cwd=ROOT, check=True)
    assert subprocess.check_output(tmp_path / "trial", text=True).splitlines() == ["1 of 100"] * 3
