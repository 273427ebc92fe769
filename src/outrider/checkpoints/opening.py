"""Turns the name of a model into its files."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from outrider import host
from outrider.checkpoints import files, ollama
from outrider.checkpoints.checkpoint import Checkpoint, FetchWeights, ProjectorFile
from outrider.checkpoints.gguf.names import choose_in_folder
from outrider.checkpoints.gguf.views import GgufMapping
from outrider.checkpoints.hub_name import HubName, parse_hub_name
from outrider.checkpoints.lora import config as lora_config
from outrider.errors import CheckpointError

Mappings = Mapping[str, GgufMapping]

_NAME_CHARS = 64  # for a file of a checkpoint


def read_checkpoint(model: str | os.PathLike[str], mappings: Mappings, revision: str | None = None) -> Checkpoint:
    """Opens a folder or a GGUF file or, where there is none of that name, Ollama's model or a Hugging Face repo.

    `mappings` are the GGUF architectures that can be read. Weights are downloaded only by `open_tensors`.
    """
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if not isinstance(name, str) or not name.strip():
        raise CheckpointError(f"A model is a GGUF file, a checkpoint folder or a Hugging Face repo id, not {model!r}.")
    try:
        path = host.with_room(Path(name).expanduser().absolute(), _NAME_CHARS)
        is_folder, is_file, exists = path.is_dir(), path.is_file(), path.exists()
    except (OSError, RuntimeError) as error:  # RuntimeError: ~ names an unknown user
        raise CheckpointError(f"Cannot open {name}: {error}") from None

    if exists and revision is not None:
        raise CheckpointError(f"{name} is a path on this machine, but only a Hugging Face repo has a revision.")
    if is_folder:
        gguf_file = choose_in_folder(name, path)
        return read_configs(name, path, None) if gguf_file is None else open_gguf(name, gguf_file, mappings)
    if is_file and (path.suffix.lower() == ".gguf" or files.read_bytes(path, 0, 4) == b"GGUF"):
        return open_gguf(name, path, mappings)
    if is_file and (listed := ollama.name_of_manifest(path)):
        raise CheckpointError(f"{name} is a manifest of Ollama's, not a model. Give the model's name, {listed}.")
    if exists:
        raise CheckpointError(
            f"{name} is a file, but not a GGUF file. Give the folder that holds config.json and the weights."
        )
    if isinstance(model, str) and (checkpoint := _open_by_name(name, mappings, revision)):
        return checkpoint
    raise CheckpointError(
        f"{name} does not exist. Give a GGUF file, a checkpoint folder, a name from `ollama list`, "
        "or a repo id such as owner/model or owner/model:Q4_K_M."
    )


def means_repo(text: str) -> HubName | None:
    """The name on the Hub that `read_checkpoint` would take the text for, unless it is a path or Ollama's."""
    is_path = os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 - these never raise
    is_ollamas = _ollamas_own(text) or ("/" in text and ollama.explain_absence(text))
    return None if is_path or is_ollamas else parse_hub_name(text, None)


def _ollamas_own(text: str) -> Path | None:
    """The manifest that the name means, unless it means a repo."""
    manifest = ollama.find_manifest(text)
    return manifest if manifest and not ollama.is_from_hub(manifest) and not is_downloaded_repo(text) else None


def _open_by_name(text: str, mappings: Mappings, revision: str | None) -> Checkpoint | None:
    manifest = _ollamas_own(text)
    if manifest and revision is None:
        return open_ollamas(ollama.OllamaModel.read(text, manifest), mappings)
    if revision is not None:
        hint = f"Ollama has {text}, but only a Hugging Face repo has a revision." if manifest else ""
    elif (hint := ollama.explain_absence(text)) and "/" in text:  # it has the host of Ollama's registry
        raise CheckpointError(f"{text} is not on this machine. {hint}")
    name = parse_hub_name(text, revision)
    return _open_repo(name, mappings, hint) if name else None


def open_ollamas(model: ollama.OllamaModel, mappings: Mappings) -> Checkpoint:
    checkpoint = open_gguf(model.name, model.layers["model"], mappings)
    if projector := model.layers.get("projector"):
        checkpoint = replace(checkpoint, list_projectors=lambda _: [ProjectorFile(projector)])
    has_template = bool((checkpoint.read_json("tokenizer_config.json") or {}).get("chat_template"))
    parts = {"system": "SYSTEM", "messages": "MESSAGE"} | ({} if has_template else {"template": "TEMPLATE"})
    if unused := [instruction for kind, instruction in parts.items() if kind in model.layers]:
        advice = "" if has_template else " The file has no Jinja template, so a chat needs one as chat_template."
        message = "Outrider does not apply the %s in the Modelfile of %s.%s"
        logging.getLogger(__name__).warning(message, " and ".join(unused), model.name, advice)
    return replace(checkpoint, generation_config={**checkpoint.generation_config, **model.read_sampling()})


# These import gguf and huggingface_hub, which a folder of safetensors never needs.
def open_gguf(name: str, path: Path, mappings: Mappings) -> Checkpoint:
    from outrider.checkpoints.gguf import checkpoint

    return checkpoint.open_gguf(name, path, mappings)


def is_downloaded_repo(text: str) -> bool:
    """Whether the name already means a repo here, which a model of that name in Ollama must not change."""
    name = None if "://" in text else parse_hub_name(text, None)
    if name is None:
        return False
    from outrider.checkpoints.snapshot import repo_folder

    return any(repo_folder(name.repo_id).glob("snapshots/*"))


def _open_repo(name: HubName, mappings: Mappings, hint: str) -> Checkpoint:
    from outrider.checkpoints import hub
    from outrider.checkpoints.snapshot import Snapshot

    found: Snapshot | hub.Listing | hub.ListingError | None = None
    if name.tag is None:
        try:
            found = hub.fetch_small_files(name)
        except hub.ListingError as error:  # a GGUF file of the repo may be here
            found = error
    if isinstance(found, Snapshot):
        checkpoint = read_configs(name.repo_id, found.folder, partial(hub.fetch_weights, name, found))
        return replace(checkpoint, fetch_files=partial(hub.fetch_files, found))
    from outrider.checkpoints.gguf import remote

    try:
        if isinstance(found, hub.ListingError):
            return remote.open_unlisted(name, mappings, found)
        return remote.open_remote(name, mappings, found)
    except hub.ListingError as error:
        raise CheckpointError(f"{error} {hint}".rstrip()) from error.__cause__


def read_configs(name: str, folder: Path, fetch_weights: FetchWeights | None) -> Checkpoint:
    config = files.read_json(folder / "config.json")
    if config is None:
        advice = lora_config.AS_MODEL_ADVICE * (folder / lora_config.CONFIG_FILE).is_file()
        raise CheckpointError(f"{name} has no config.json, so it is not a checkpoint folder.{advice}")
    generation_config = files.read_json(folder / "generation_config.json") or {}
    return Checkpoint(name, folder, config, generation_config, fetch_weights)
