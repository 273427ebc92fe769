"""Finds a model in Ollama's store, which is only read.

A manifest, `manifests/HOST/NAMESPACE/MODEL/TAG`, lists a model's layers. Each is a file in `blobs/`, named by its hash.
"""

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from outrider.checkpoints import files
from outrider.checkpoints.hub_name import LATEST
from outrider.errors import CheckpointError

HUB_HOSTS = ("hf.co", "huggingface.co")
WEBSITE = "ollama.com"

_REGISTRY, _LIBRARY = "registry.ollama.ai", "library"
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where Ollama's installer for Linux has it
_NAME = re.compile(r"(?:(?:(?:https?://)?(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."
_SAMPLING = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
}
_MOST_LISTED = 12

_Name = tuple[str, ...]  # the host, the namespace, the model and the tag


@dataclass(frozen=True)
class OllamaModel:
    """A model's layers: the path of each, by its kind, such as `model` or `params`."""

    name: str
    layers: Mapping[str, Path]

    @classmethod
    def read(cls, name: str, manifest: Path) -> Self:
        """Raises unless the manifest describes one GGUF file that is there."""
        listed = (files.read_json(manifest) or {}).get("layers") or []
        blobs = manifest.parents[4] / "blobs"
        layers = dict(_read_layer(manifest, blobs, layer) for layer in (listed if isinstance(listed, list) else [None]))
        if "model" not in layers:
            raise CheckpointError(f"Ollama has no GGUF file for {name}: it is a cloud model, or in another format.")
        if "adapter" in layers:
            raise CheckpointError(f"Ollama's {name} has an ADAPTER, which Outrider does not apply.")
        for path in (layers[kind] for kind in ("model", "params") if kind in layers):
            if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a folder that may not be entered
                raise CheckpointError(f"Ollama's {name} needs {path}, which cannot be found. Pull it again in Ollama.")
        return cls(name, layers)

    def read_sampling(self) -> dict[str, Any]:
        """The Modelfile's sampling parameters, under generation_config.json's names."""
        parameters = (files.read_json(self.layers["params"]) if "params" in self.layers else None) or {}
        return {ours: parameters[theirs] for theirs, ours in _SAMPLING.items() if theirs in parameters}


def find_manifest(text: str) -> Path | None:
    """The manifest of the model that Ollama would run under this name, in any case, if it has one."""
    if not (match := _NAME.fullmatch(text)):
        return None
    wanted = _folded((match[1] or _REGISTRY, match[2] or _LIBRARY, match[3], match[4] or LATEST))
    return next((path for name, path in _list_manifests() if _folded(name) == wanted), None)


def list_models() -> list[tuple[str, Path]]:
    """Each model's name, as `ollama list` shows it, and its manifest."""
    return [(_shortest(name), path) for name, path in _list_manifests() if _NAME.fullmatch(_shortest(name))]


def name_of_manifest(path: Path) -> str | None:
    """The name of the model, if the file is in the place of a manifest."""
    return _shortest(path.parts[-4:]) if path.parts[-5:-4] == ("manifests",) else None


def is_from_hub(manifest: Path) -> bool:
    return manifest.parts[-4].lower() in HUB_HOSTS


def explain_absence(text: str) -> str:
    """A sentence for a name that can be meant for Ollama but is not in its store, or else an empty string."""
    match = _NAME.fullmatch(text)
    names = [_shortest(name) for name, _ in _list_manifests()]
    if not match or (match[1] not in (_REGISTRY, WEBSITE) and (match[2] or not (match[4] or names))):
        return ""
    names.sort(key=lambda name: match[3].lower() not in name.lower())
    has = f"only {', '.join(names[:_MOST_LISTED])}{' and more' * (len(names) > _MOST_LISTED)}" if names else "no model"
    return (
        f"If it is Ollama's name, run `ollama pull` first: Outrider finds {has} in {' or '.join(map(str, _stores()))}. "
        "OLLAMA_MODELS names another folder."
    )


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(chosen)]
    own = Path(os.path.expanduser("~/.ollama/models"))  # noqa: PTH111 - a user may have no home
    return [own, _SERVICE_STORE] if _SERVICE_STORE.is_absolute() else [own]  # on Windows it lacks a drive


def _list_manifests() -> list[tuple[_Name, Path]]:
    # Not by Path.glob, which raises if the store is in a folder that only Ollama's own user may enter.
    found = {store: glob.glob("manifests/*/*/*/*", root_dir=store) for store in _stores()}  # noqa: PTH207
    paths = [store / name for store, names in found.items() for name in sorted(names)]
    return [(path.parts[-4:], path) for path in paths]


def _folded(name: _Name) -> _Name:
    host, *rest = (part.lower() for part in name)
    return _REGISTRY if host == WEBSITE else host, *rest


def _shortest(name: _Name) -> str:
    """The name as `ollama list` shows it."""
    return f"{'/'.join(name[:3])}:{name[3]}".removeprefix(f"{_REGISTRY}/{_LIBRARY}/").removeprefix(f"{_REGISTRY}/")


def _read_layer(manifest: Path, blobs: Path, layer: object) -> tuple[str, Path]:
    match layer:
        case {"mediaType": str(kind), "digest": str(digest)} if found := _DIGEST.fullmatch(digest):
            return kind.removeprefix(_LAYER_TYPE), blobs / f"sha256-{found[1]}"
    raise CheckpointError(f"Ollama's manifest {manifest} is damaged: a layer lacks its mediaType or its digest.")
