"""Stores the models that one version of Ollama makes of the tests' checkpoints. Run it for each version in `MODELS`.

python -m tests.checkpoints.ollama_oracle PATH/TO/ollama VERSION

It starts that Ollama's server, so run it in a network namespace that has only loopback.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.checkpoints import ollama_cases as cases


def create(ollama, environment, folder, model):
    cases.complete_as_published(cases.write_source(folder, model), model)
    parameters = cases.PARAMETERS | {"num_ctx": 64} if model.startswith("qwen35:") else {}
    (folder / "Modelfile").write_text("FROM .\n" + "".join(f"PARAMETER {k} {v}\n" for k, v in parameters.items()))
    subprocess.run([ollama, "create", model], cwd=folder, env=environment, check=True)


def keep(store, model):
    """Copies a manifest and its blobs. The store also holds the checkpoint, which Ollama's client sent to it."""
    manifest = json.loads(cases.manifest_of(model, store).read_text())
    blobs = [store / "blobs" / layer["digest"].replace(":", "-") for layer in (manifest["config"], *manifest["layers"])]
    for file in (cases.manifest_of(model, store), *blobs):
        copy = cases.STORE / file.relative_to(store)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


@contextmanager
def serving(ollama, work):
    """Gives the environment for the clients of a server whose store is in `work`."""
    settings = {"HOME": str(work), "OLLAMA_MODELS": str(work / "store"), "OLLAMA_HOST": "127.0.0.1:11434"}
    environment = {"PATH": os.environ["PATH"]} | settings
    with subprocess.Popen([ollama, "serve"], env=environment) as server:
        try:
            while subprocess.run([ollama, "list"], env=environment, capture_output=True, check=False).returncode:
                if server.poll() is not None:
                    sys.exit("Ollama's server did not start.")
                time.sleep(0.5)
            yield environment
        finally:
            server.terminate()


def main(ollama, version, work):
    with serving(ollama, work) as environment:
        for model in cases.MODELS:
            if model.endswith(f":{version}"):
                create(ollama, environment, work / model.partition(":")[0], model)
                keep(work / "store", model)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).absolute(), sys.argv[2], Path(folder))
