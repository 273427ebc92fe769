"""Finds a listed model by the ways in which people and programs write its name. It looks at no file."""

from collections.abc import Collection

from outrider.checkpoints.hub_name import LATEST
from outrider.checkpoints.ollama import HUB_HOSTS


def find_name(text: str, names: Collection[str]) -> str | None:
    """The name that the text means: itself, or the only one that differs in no more than case, `:latest` or `hf.co/`.

    A repo's id alone means its only GGUF model.
    """
    if text in names:
        return text
    wanted = _plain(text)
    same = [name for name in names if _plain(name) == wanted]
    tagged = [name for name in names if "/" in wanted and _plain(name).partition(":")[0] == wanted]
    found = [name for name in same if name == text.removesuffix(f":{LATEST}")] or same or tagged
    return found[0] if len(found) == 1 else None


def _plain(name: str) -> str:
    name = name.casefold().removesuffix(f":{LATEST}")
    host, _, rest = name.partition("/")
    return rest if host in HUB_HOSTS else name
