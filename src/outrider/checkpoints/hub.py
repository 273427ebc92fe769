"""Downloads what the cache lacks of a Hugging Face repo, and nothing else.

huggingface_hub does the writing, with its locks and retries. This module chooses the files and explains failures.
"""

import fnmatch
import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http import HTTPStatus

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

from outrider.checkpoints.gguf.names import choice_error, model_files
from outrider.checkpoints.progress import silent_bar_class
from outrider.checkpoints.shards import SINGLE_FILE, no_weights_error, shard_names, stays_inside
from outrider.checkpoints.snapshot import SMALL_FILES, Snapshot
from outrider.errors import CheckpointError, OutriderError

_TEMPLATES = "additional_chat_templates/*.jinja"
_RANGE_RETRIES, _FIRST_WAIT_SECONDS = 2, 0.25  # a plan should be quick, and the library's defaults wait for 23 s


def fetch_small_files(repo_id: str) -> Snapshot:
    """A snapshot with the repo's configs, tokenizer, templates and shard index."""
    with hub_call(repo_id):
        cached = Snapshot.find(repo_id)
        if cached is not None and cached.has_small_files():
            return cached
    try:
        commit, repo_files = list_repo(repo_id, "main")
    except CheckpointError:
        if cached is None:
            raise
        return cached  # the config is enough for a plan, and whatever needs more will say what it lacks

    has_safetensors = "config.json" in repo_files and any(name.endswith(".safetensors") for name in repo_files)
    if model_files(repo_files) and not has_safetensors:
        raise choice_error(repo_id, "has no safetensors checkpoint", repo_files)
    if "config.json" not in repo_files:
        raise CheckpointError(f"The repo {repo_id} has no config.json, so it is not a checkpoint.")
    with hub_call(repo_id):
        snapshot = Snapshot.of(repo_id, commit)
        _download_small_files(snapshot, repo_files)
        # Older weights stay the main branch until `fetch_weights` has the new ones, so that they still run offline.
        if snapshot.has_weights() or not (cached and cached.has_weights()):
            snapshot.record_as_main(repo_files)
    return snapshot


def fetch_weights(snapshot: Snapshot, on_download: Callable[[int, int], None] | None) -> None:
    """Completes the snapshot's weights. Progress counts only the files that were missing."""
    if snapshot.has_weights():
        return
    _, repo_files = list_repo(snapshot.repo_id, snapshot.commit)
    with hub_call(snapshot.repo_id):
        _download_small_files(snapshot, repo_files)  # the Hub may have been out of reach at opening
        names = [SINGLE_FILE] if SINGLE_FILE in repo_files else shard_names(snapshot.folder)
        if not names:
            raise no_weights_error(snapshot.repo_id, repo_files)
        for name in names:
            if name not in repo_files:
                raise CheckpointError(f"The repo {snapshot.repo_id} lacks {name}, though its index lists that file.")
        download_missing(snapshot, names, on_download)
        snapshot.record_as_main(repo_files)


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


def list_repo(repo_id: str, revision: str) -> tuple[str, frozenset[str]]:
    """The revision's commit id and file names."""
    with hub_call(repo_id):
        info = huggingface_hub.HfApi().model_info(repo_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if info.sha is None or not info.sha.isalnum():
        raise CheckpointError(f"The Hugging Face Hub gave no commit id for {repo_id}. Check HF_ENDPOINT.")
    return info.sha, frozenset(file.rfilename for file in info.siblings or () if stays_inside(file.rfilename))


def _download_small_files(snapshot: Snapshot, repo_files: Collection[str]) -> None:
    # Not by snapshot_download, which needs a listing that some mirrors lack.
    for name in (*fnmatch.filter(sorted(repo_files), _TEMPLATES), *SMALL_FILES):
        if name in repo_files and not snapshot.has(name):
            _download(snapshot, name, None)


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
