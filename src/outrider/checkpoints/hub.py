"""Downloads what the cache lacks of a Hugging Face repo, and nothing else.

huggingface_hub does the writing, with its locks and retries. This module chooses the files and explains failures.
"""

import fnmatch
import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    http_backoff,
    http_stream_backoff,
    validate_repo_id,
)

from outrider.checkpoints.gguf.names import model_files
from outrider.checkpoints.hub_name import MAIN, HubName
from outrider.checkpoints.lora import config as lora_config
from outrider.checkpoints.progress import silent_bar_class
from outrider.checkpoints.shards import SINGLE_FILE, no_weights_error, shard_names, stays_inside
from outrider.checkpoints.snapshot import POOLING_FILES, PROCESSOR_FILES, SMALL_FILES, Snapshot
from outrider.errors import CheckpointError, OutriderError
from outrider.host import call_interruptibly

_TEMPLATES = "additional_chat_templates/*.jinja"
_LISTING_RETRIES = 5  # as for a download
_RANGE_RETRIES, _FIRST_WAIT_SECONDS = 2, 0.25  # a plan should be quick, and the library's defaults wait for 23 s


class ListingError(CheckpointError):
    """The Hub did not say which files a repo has."""


@dataclass(frozen=True)
class Listing:
    """A repo's files at one commit."""

    commit: str
    filenames: frozenset[str]

    @property
    def has_only_gguf(self) -> bool:
        names = self.filenames
        has_safetensors = "config.json" in names and any(name.endswith(".safetensors") for name in names)
        return bool(model_files(names)) and not has_safetensors


def fetch_small_files(name: HubName) -> Snapshot | Listing:
    """A snapshot with the repo's configs, tokenizer, templates and shard index; or the list of a repo of GGUF files."""
    repo_id, revision = name.repo_id, name.revision or MAIN
    with hub_call(repo_id):
        cached = Snapshot.at(repo_id, revision)
        cached = cached if cached and cached.has("config.json") else None
        if cached and not name.is_branch and cached.has_small_files():
            return cached
    try:
        listing = list_repo(name, may_wait=cached is None or name.is_branch)
    except ListingError as error:
        if cached is None:
            raise
        warn_if_stale(name, error)
        return cached  # the config is enough for a plan, and whatever needs more will say what it lacks

    if listing.has_only_gguf:
        return listing
    if "config.json" not in listing.filenames:
        advice = lora_config.AS_MODEL_ADVICE * (lora_config.CONFIG_FILE in listing.filenames)
        raise CheckpointError(f"The repo {repo_id} has no config.json, so it is not a checkpoint.{advice}")
    with hub_call(repo_id):
        snapshot = Snapshot.of(repo_id, listing.commit)
        _download_small_files(snapshot, listing.filenames)
        # Older weights stay the branch until `fetch_weights` has the new ones, so that they still run offline.
        if snapshot.has_weights() or not (cached and cached.has_weights()):
            snapshot.record_as(revision)
    return snapshot


def fetch_weights(name: HubName, snapshot: Snapshot, on_download: Callable[[int, int], None] | None) -> None:
    """Completes the snapshot's weights. Progress counts only the files that were missing."""
    if snapshot.has_weights():
        return
    repo_files = list_repo(HubName(name.repo_id, revision=snapshot.commit)).filenames
    with hub_call(name.repo_id):
        _download_small_files(snapshot, repo_files)  # the Hub may have been out of reach at opening
        shards = [SINGLE_FILE] if SINGLE_FILE in repo_files else shard_names(snapshot.folder)
        if not shards:
            raise no_weights_error(name.repo_id, repo_files)
        for shard in shards:
            if shard not in repo_files:
                raise CheckpointError(f"The repo {name.repo_id} lacks {shard}, though its index lists that file.")
        download_missing(snapshot, shards, on_download)
        snapshot.record_as(name.revision or MAIN)


def fetch_files(snapshot: Snapshot, filenames: Collection[str]) -> None:
    """Downloads those that the repo has. It asks the Hub only about files of which the cache knows nothing."""
    if unknown := [name for name in filenames if not snapshot.knows(name)]:
        repo_files = list_repo(HubName(snapshot.repo_id, revision=snapshot.commit)).filenames
        with hub_call(snapshot.repo_id):
            for name in repo_files.intersection(unknown):
                _download(snapshot, name, None)
            snapshot.record_absences(repo_files, unknown)


def warn_if_stale(name: HubName, error: ListingError) -> None:
    """Tells a user who asked for a branch that they get what it was."""
    if name.is_branch:
        reason = type(error.__cause__ or error).__name__  # the error's own text is for a model that is not here
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            reason = f"HTTP {error.__cause__.response.status_code}"
        message = "Outrider takes %s as it was downloaded: the Hugging Face Hub did not say where %r is now (%s)."
        logging.getLogger("outrider").warning(message, name, name.revision, reason)


def download_missing(
    snapshot: Snapshot, names: Collection[str], on_download: Callable[[int, int], None] | None
) -> None:
    """Downloads those of the files that the snapshot lacks, and reports the bytes of all as one count."""
    sizes = {name: _size_bytes(snapshot, name) for name in names if not snapshot.has(name)}
    total_bytes = sum(sizes.values())

    def report(earlier_bytes: int, file_bytes: int) -> None:
        if on_download is not None:
            on_download(min(earlier_bytes + file_bytes, total_bytes), total_bytes)

    done_bytes = 0
    report(0, 0)
    for name, size_bytes in sizes.items():
        _download(snapshot, name, partial(report, done_bytes))
        report(done_bytes, size_bytes)
        done_bytes += size_bytes


def download_range(snapshot: Snapshot, filename: str, offset: int, count: int) -> bytes:
    """A piece of a file, which is not cached: `count` bytes, or fewer at the end of the file."""
    url = huggingface_hub.hf_hub_url(snapshot.repo_id, filename, revision=snapshot.commit)
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
    with http_stream_backoff(
        "GET",
        url,
        headers=headers,
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        max_retries=_RANGE_RETRIES,
        base_wait_time=_FIRST_WAIT_SECONDS,
    ) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return b""
        huggingface_hub.hf_raise_for_status(response)
        unwanted = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset  # a mirror may ignore Range
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk[unwanted:]
            unwanted = max(0, unwanted - len(chunk))
            if len(data) >= count:
                break
    return bytes(data[:count])


def list_repo(name: HubName, *, may_wait: bool = True) -> Listing:
    """The files at the name's revision. Waits for a busy Hub, unless the caller has a copy to go on with."""
    revision = quote(name.revision or MAIN, safe="")
    try:
        with hub_call(name.repo_id):
            validate_repo_id(name.repo_id)
            ask = partial(
                http_backoff,  # not HfApi.model_info, which never tries again
                "GET",
                f"{constants.ENDPOINT}/api/models/{name.repo_id}/revision/{revision}",
                headers=build_hf_headers(),
                timeout=constants.HF_HUB_ETAG_TIMEOUT,
                max_retries=_LISTING_RETRIES * may_wait,
                retry_on_exceptions=(),  # with no network, the answer should be quick
            )
            huggingface_hub.hf_raise_for_status(response := call_interruptibly(ask))
            info = huggingface_hub.ModelInfo(**response.json())  # type: ignore[no-untyped-call]
    except CheckpointError as error:
        if isinstance(error.__cause__, errors.RevisionNotFoundError):
            fault = f"The repo {name.repo_id} has no branch, tag or commit {name.revision or MAIN!r}."
            raise ListingError(fault) from error.__cause__
        raise ListingError(str(error)) from error.__cause__
    if not isinstance(info.sha, str) or not info.sha.isalnum():
        raise ListingError(f"The Hugging Face Hub gave no commit id for {name.repo_id}. Check HF_ENDPOINT.")
    return Listing(info.sha, frozenset(file.rfilename for file in info.siblings or () if stays_inside(file.rfilename)))


def _download_small_files(snapshot: Snapshot, repo_files: Collection[str]) -> None:
    # Not by snapshot_download, which needs a listing that some mirrors lack.
    for name in (*fnmatch.filter(sorted(repo_files), _TEMPLATES), *POOLING_FILES, *PROCESSOR_FILES, *SMALL_FILES):
        if name in repo_files and not snapshot.has(name):
            _download(snapshot, name, None)
    snapshot.record_absences(repo_files)


def _download(snapshot: Snapshot, filename: str, on_bytes: Callable[[int], None] | None) -> None:
    bar_class = silent_bar_class(on_bytes)
    huggingface_hub.hf_hub_download(snapshot.repo_id, filename, revision=snapshot.commit, tqdm_class=bar_class)


def _size_bytes(snapshot: Snapshot, filename: str) -> int:
    file = huggingface_hub.hf_hub_download(snapshot.repo_id, filename, revision=snapshot.commit, dry_run=True)
    return file.file_size or 0


@contextmanager
def hub_call(repo_id: str) -> Iterator[None]:
    """Runs a call of huggingface_hub, and puts its failures in plain words."""
    try:
        with _only_waits_are_logged(), warnings.catch_warnings(action="ignore"):
            yield
    except OutriderError:
        raise
    except Exception as error:  # the HTTP client and Xet share no base class with the hub's own errors
        raise CheckpointError(_explain(repo_id, error)) from error


@contextmanager
def _only_waits_are_logged() -> Iterator[None]:
    """Keeps huggingface_hub's log off stderr, but for its waits before a retry, which would look like a hang."""

    def tell_of_wait(record: logging.LogRecord) -> bool:
        if "[Retry " in (message := record.getMessage()):
            logging.getLogger("outrider").warning("The Hugging Face Hub is busy or out of reach. %s", message)
        return False

    library, requests = logging.getLogger("huggingface_hub"), logging.getLogger(http_stream_backoff.__module__)
    with ExitStack() as undo:
        requests.addFilter(tell_of_wait)
        undo.callback(requests.removeFilter, tell_of_wait)
        for logger, level in ((library, logging.CRITICAL), (requests, logging.WARNING)):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield


def _explain(repo_id: str, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__  # the hub's wrapper hides why it had to look in the cache
    if isinstance(error, errors.GatedRepoError):
        return (
            f"The repo {repo_id} is gated. Accept its terms at {constants.ENDPOINT}/{repo_id}, "
            "then sign in with `hf auth login` or set HF_TOKEN."
        )
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return (
            f"{repo_id} is neither a folder nor a Hugging Face repo that you can read. Check the spelling; "
            "for a private repo, sign in with `hf auth login` or set HF_TOKEN."
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            f"Cannot download {repo_id}: the Hugging Face Hub answered with HTTP 429, too many requests. "
            "Try again later; signing in with `hf auth login` or HF_TOKEN raises the limit."
        )
    if status is not None:
        return f"Cannot download {repo_id}: the Hugging Face Hub answered with HTTP {status}. Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo_id} is neither a folder nor fully downloaded, and HF_HUB_OFFLINE forbids a download."
    detail = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
        return f"Cannot save {repo_id} in {constants.HF_HUB_CACHE}: {detail}. HF_HUB_CACHE chooses another folder."
    return (
        f"{repo_id} is neither a folder nor fully downloaded, and the Hugging Face Hub cannot be reached "
        f"({detail}). Check the network and try again."
    )
