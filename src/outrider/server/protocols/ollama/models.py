"""Ollama's descriptions of a model: in /api/tags, /api/ps and /api/show."""

import hashlib
import time

from outrider.loading.card import ModelCard
from outrider.server.client import Json, ModelInfo
from outrider.server.protocols.fields import Fields
from outrider.server.protocols.ollama.answers import timestamp
from outrider.server.protocols.ollama.fields import LONGEST_SECONDS

VERSION = "0.24.0"  # clients choose features by it, so it is that of the Ollama whose API this follows

# Clients search a Go template for these, to learn what a model takes.
_TEMPLATE_VARIABLES = {"tools": "{{ .System }}{{ .Tools }}", "completion": "{{ .Prompt }}", "insert": "{{ .Suffix }}"}


class ShowRequest(Fields):
    """The body of /api/show."""

    model: str = ""
    name: str = ""  # the older spelling


def listed(info: ModelInfo, card: ModelCard) -> Json:
    return _identity(info, card) | {
        "modified_at": timestamp(card.modified_at),
        "size": card.size_bytes,
        "capabilities": card.capabilities,
    }


def running(info: ModelInfo, card: ModelCard, expires_at: float) -> Json:
    return _identity(info, card) | {
        "size": info.memory_bytes + info.gpu_bytes,
        "size_vram": info.gpu_bytes,
        "expires_at": timestamp(min(expires_at, time.time() + LONGEST_SECONDS)),
        "context_length": info.max_context,
    }


def shown(info: ModelInfo, card: ModelCard) -> Json:
    """Its context is the one that is served. Clients size their prompts by it, and cannot raise it."""
    return {
        "modified_at": timestamp(card.modified_at),
        "details": _details(info, card),
        "capabilities": card.capabilities,
        "parameters": f"num_ctx {info.max_context}",
        "template": "".join(text for name, text in _TEMPLATE_VARIABLES.items() if name in card.capabilities),
        "modelfile": f"FROM {_tagged(info.name)}\nPARAMETER num_ctx {info.max_context}\n",
        "model_info": {
            "general.architecture": card.family,
            "general.basename": info.name,
            "general.parameter_count": card.num_parameters,
            f"{card.family}.context_length": info.max_context,
            f"{card.family}.embedding_length": card.width,
        },
    }


def _identity(info: ModelInfo, card: ModelCard) -> Json:
    name, digest = _tagged(info.name), hashlib.sha256((card.digest or info.name).encode()).hexdigest()
    return {"name": name, "model": name, "digest": digest, "details": _details(info, card)}


def _tagged(name: str) -> str:
    """Some clients add this tag to a name that has none, and then look for it in the list."""
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _details(info: ModelInfo, card: ModelCard) -> Json:
    count = card.num_parameters
    return {
        "parent_model": "",
        "format": card.format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": card.quantisation,
        "context_length": info.max_context,
        "embedding_length": card.width,
    }
