"""Finds the files of a drafter that is published apart from its model: by its name, or beside the model."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import NamedTuple

from outrider.checkpoints.checkpoint import Checkpoint
from outrider.checkpoints.gguf.names import drafter_files, first_parts, tag_of
from outrider.checkpoints.hub_name import LATEST, HubName, parse_hub_name
from outrider.errors import CheckpointError

_KINDS = ("dspark", "dflash2", "dflash", "assistant", "mtp")  # the most tokens a step first, as their makers report


class DrafterName(NamedTuple):
    """What `read_checkpoint` opens."""

    name: str
    revision: str | None = None

    @property
    def is_mtp_file(self) -> bool:
        return _kind(self.name) == "mtp"


def is_published(name: str | os.PathLike[str]) -> bool:
    """Whether a name may mean such a drafter, as against a folder that `outrider train-head` wrote, or nothing."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111, as Path raises for an unknown user
    if not os.path.exists(path):  # noqa: PTH110, as Path raises for a name that is too long
        return isinstance(name, str) and (name.lower().endswith(".gguf") or _looks_like_a_repo(name))
    filenames = _listed(path)
    return path.is_file() or (
        "head.json" not in filenames and bool("config.json" in filenames or first_parts(filenames))
    )


def _looks_like_a_repo(name: str) -> bool:
    """A path into a folder that is here is a mistyped path, and not worth asking the Hub about."""
    return "/" in name and not os.path.isdir(name.partition("/")[0]) and parse_hub_name(name, None) is not None  # noqa: PTH112


def resolve_drafter(name: str | os.PathLike[str]) -> DrafterName:
    """Narrows a folder or a repo of GGUF files to one. A tag would otherwise mean the model beside it."""
    text = os.fspath(name)
    path = Path(os.path.expanduser(text))  # noqa: PTH111, as Path raises for an unknown user
    if os.path.exists(path):  # noqa: PTH110, as Path raises for a name that is too long
        filenames = _listed(path)
        return DrafterName(text if "config.json" in filenames else str(path / _choose(text, filenames, None)))
    hub_name = parse_hub_name(text, None) if isinstance(name, str) else None
    if hub_name is None or (hub_name.tag or "").lower().endswith(".gguf"):
        return DrafterName(text)
    filename = _choose(text, _repo_files(hub_name), None if hub_name.tag == LATEST else hub_name.tag)
    return DrafterName(f"{hub_name.repo_id}:{filename}", hub_name.revision) if filename else DrafterName(text)


def find_drafters(model: Checkpoint) -> list[DrafterName]:
    """Those beside a model, the likeliest first: a folder may hold several models, each with its own."""
    folder, own = model.folder, _own_name(model)
    found = [DrafterName(str(folder / name)) for name in drafter_files(_listed(folder)) if name != own]
    if not model.list_projectors:  # a folder of safetensors, beside which a drafter is a folder too
        wanted = {f"{folder.name}-{kind}".lower() for kind in _KINDS}
        found += [DrafterName(str(folder.parent / name)) for name in _listed(folder.parent) if name.lower() in wanted]
    found += [DrafterName(*each) for each in model.list_drafters() if PurePath(each[0]).name != own]

    def rank(drafter: DrafterName) -> tuple[int, int, bool, int, str]:
        name = drafter.name
        is_alike = tag_of(name) == tag_of(f"{own}.")
        return -len(_words(name) & _words(own)), _KINDS.index(_kind(name)), not is_alike, _bulk(name), name

    return sorted(set(found), key=rank)


def names_another_model(drafter: DrafterName, model: Checkpoint) -> bool:
    """Whether its name has a word that the model's lacks, as `dflash-Model-4B` has for `Model-9B`."""
    return bool(_words(drafter.name) - _words(_own_name(model)) - set(_KINDS))


def _own_name(model: Checkpoint) -> str:
    return os.path.basename(model.name.rstrip("/")) or model.folder.name  # noqa: PTH119


def _repo_files(name: HubName) -> Collection[str]:
    """Those to choose from, which are none in a repo of safetensors. A copy that is here needs no network."""
    from outrider.checkpoints import hub  # these import huggingface_hub, which a path never needs
    from outrider.checkpoints.gguf import copies
    from outrider.checkpoints.snapshot import Snapshot

    with hub.hub_call(name.repo_id):
        cached, snapshot = copies.in_cache(name), Snapshot.at(name.repo_id, name.revision or "main")
    if name.tag is None and snapshot and snapshot.has("config.json") and not cached:
        return ()
    if any(name.tag is None or tag_of(file) == name.tag.upper() for file in drafter_files(cached)):
        return cached
    try:
        filenames = hub.list_repo(name, may_wait=not cached).filenames
    except hub.ListingError:
        if not cached:
            raise
        return cached
    return () if name.tag is None and any(file.endswith(".safetensors") for file in filenames) else filenames


def _choose(name: str, filenames: Collection[str], tag: str | None) -> str:
    """The best drafter with this quantisation, or "" if there is no GGUF file."""
    files = drafter_files(filenames) or first_parts(filenames)
    tagged = [file for file in files if tag is None or tag_of(file) == tag.upper()]
    if files and not tagged:
        raise CheckpointError(f"There is no drafter {name}. After the colon, give one of {', '.join(files)}.")
    return min(tagged, key=lambda file: (_KINDS.index(_kind(file)), _bulk(file)), default="")


def _listed(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError:
        return []


def _kind(name: str) -> str:
    words = _words(name)
    return next((kind for kind in _KINDS if kind in words), _KINDS[-1])


def _bulk(name: str) -> int:
    """Ranks quantisations by how far they are from 4 bits, which cost a draft little acceptance."""
    bits = re.search(r"\d+", tag_of(name) or "")
    return abs(int(bits[0]) - 4) if bits else 32


def _words(name: str) -> set[str]:
    """Those of a file's own name, up to its quantisation."""
    base = re.split(r"[/\\:]", name)[-1].upper().removesuffix(".GGUF")
    return set(re.split(r"[-_ ]", base.replace(tag_of(f"{base}.") or " ", " ").lower())) - {""}
