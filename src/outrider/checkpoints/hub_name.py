"""Reads the ways to name a model on the Hugging Face Hub: a repo id, with or without a tag, or a URL."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from outrider.errors import CheckpointError

MAIN = "main"
LATEST = "latest"  # Ollama's tag for a repo's default GGUF file

_REPO_ID = re.compile(r"((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?::(?!/)([\w./+-]+))?", re.ASCII)  # not C:/path
_URL = re.compile(r"(?:https?|hf)://|(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
_WWW = re.compile(r"^(https?://)?www\.(?=(?:hf|huggingface)\.co/)", re.IGNORECASE)
_SHOWN_FILE = re.compile(r"[?&]show_file_info=([^&#]+)")  # a repo's page, with one of its files picked
_URL_AND_TAG = re.compile(r"((?:\w+://)?(?:[^/]+/){1,2}[^/:]+):([\w./+-]+)", re.ASCII)
_CHECKPOINT_FILE = re.compile(r"[^/]*\.(?:json|safetensors)")
_REVISION = re.compile(r"(?!.*\.\.)[\w+@-][\w.+@-]{0,199}(?:/[\w+@-][\w.+@-]{0,199}){0,9}")  # it becomes a path
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class HubName:
    """A model in a repo. With no revision, it is the main branch as that was when the model was downloaded."""

    repo_id: str
    tag: str | None = None  # a quantisation such as Q4_K_M, the path of a GGUF file or of its folder/, or LATEST
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.repo_id}:{self.tag}" if self.tag else self.repo_id

    @property
    def is_branch(self) -> bool:
        """Whether the revision can move, so that only the Hub knows its commit."""
        return self.revision is not None and not is_commit(self.revision)


def is_commit(revision: str) -> bool:
    return _COMMIT.fullmatch(revision) is not None


def parse_hub_name(text: str, revision: str | None) -> HubName | None:
    """The model that the text names, or None if it has no such form."""
    if _URL.match(text):
        name = _parse_url(text, revision)
    elif (match := _REPO_ID.fullmatch(text)) and (match[2] or not text.endswith(".gguf")):
        name = HubName(match[1], match[2], revision)
    else:
        return None
    if name.revision is not None and not (isinstance(name.revision, str) and _REVISION.fullmatch(name.revision)):
        raise CheckpointError(f"The revision {name.revision!r:.80} is not the name of a branch, a tag or a commit.")
    return name


def _parse_url(text: str, revision: str | None) -> HubName:
    from huggingface_hub import constants, parse_hf_uri  # slow to import

    url, tag = match.groups() if (match := _URL_AND_TAG.fullmatch(text)) else (text, None)
    try:
        place = parse_hf_uri(_WWW.sub(r"\1", url), constants.ENDPOINT)
    except ValueError:
        place = None
    if place is None or place.type != "model":
        raise CheckpointError(
            f"{text} is not the URL of a model's repo or file on the Hugging Face Hub. "
            "Download a file from elsewhere yourself, and give its path."
        )
    path = unquote(shown[1]) if (shown := _SHOWN_FILE.search(url)) else place.path_in_repo
    if path and not _CHECKPOINT_FILE.fullmatch(path):
        tag = path if path.lower().endswith(".gguf") else f"{path}/"
    if place.revision in (None, MAIN):  # every file's URL has a branch, so main there asks for no refresh
        return HubName(place.id, tag, revision)
    if revision not in (None, place.revision):
        raise CheckpointError(f"{text} is at the revision {place.revision!r}, but {revision!r:.80} was asked for too.")
    return HubName(place.id, tag, place.revision)
