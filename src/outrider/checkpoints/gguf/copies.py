"""Finds the copies of a repo's GGUF models that are on this machine. Each is given by its first file's name.

The Hub's cache has one main branch for a whole repo, but each model in it is downloaded and refreshed alone. So
`.outrider_main_v1/FILENAME`, in the repo's part of the cache, holds the commit of the copy that stands for the main
branch, or nothing if no copy does. Without that file, the newest copy does.
"""

from contextlib import suppress
from pathlib import Path

from outrider.checkpoints import lm_studio, ollama
from outrider.checkpoints.gguf.names import first_parts, part_names
from outrider.checkpoints.hub_name import LATEST, MAIN, HubName
from outrider.checkpoints.snapshot import Snapshot, read_commit, repo_folder, write_commit
from outrider.errors import CheckpointError


def in_cache(name: HubName) -> dict[str, Path]:
    """The whole models in the Hub's cache, at the name's revision as far as that is known here."""
    if name.revision not in (None, MAIN):
        snapshot = Snapshot.at(name.repo_id, name.revision)
        return whole_models(snapshot.folder) if snapshot else {}
    found: dict[str, Path] = {}
    for snapshot in Snapshot.all(name.repo_id):
        for filename, path in whole_models(snapshot.folder).items():
            if read_commit(_record(name, filename)) in (None, snapshot.commit):
                found.setdefault(filename, path)
    return found


def in_lm_studio(name: HubName) -> dict[str, Path]:
    """LM Studio's downloads, unless a revision is asked for: theirs is not known."""
    folder = lm_studio.find_folder(name.repo_id) if name.revision is None else None
    return whole_models(folder) if folder else {}


def in_ollama(name: HubName) -> Path | None:
    """The file that Ollama pulled under this tag, unless a revision is asked for."""
    for host in ollama.HUB_HOSTS if name.revision is None else ():
        if manifest := ollama.find_manifest(f"{host}/{name.repo_id}:{name.tag or LATEST}"):
            with suppress(CheckpointError):  # the Hub still has it
                return ollama.OllamaModel.read(str(name), manifest).layers["model"]
    return None


def record_as_main(name: HubName, filename: str, commit: str) -> None:
    if read_commit(_record(name, filename)) != commit:
        write_commit(name.repo_id, _record(name, filename), commit)


def forget(name: HubName, filename: str) -> None:
    _record(name, filename).unlink(missing_ok=True)


def keep_main(name: HubName, filename: str) -> None:
    """Sees to it that a download of another revision does not come to stand for the main branch."""
    copy = in_cache(HubName(name.repo_id)).get(filename)
    record_as_main(name, filename, copy.parents[filename.count("/")].name if copy else "")


def _record(name: HubName, filename: str) -> Path:
    return repo_folder(name.repo_id) / ".outrider_main_v1" / filename


def whole_models(folder: Path) -> dict[str, Path]:
    there = {path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file()}
    return {first: folder / first for first in first_parts(there) if there.issuperset(part_names(first))}
