"""Sizes the replicas, and chooses one for each request. It touches no clock and no network."""

from collections import OrderedDict
from collections.abc import Collection, Iterator

import xxhash
from pydantic_core import to_json

from outrider.errors import OptionError
from outrider.server.client import Json
from outrider.service import GenerationRequest
from outrider.text import Conversation

_STEP_BYTES = 256
_MOST_STEPS = 512  # for one request; a longer prompt is known by its beginning
_MOST_PREFIXES = 200_000


def cpus_per_replica(free_cpus: Collection[float], num_replicas: int) -> float:
    """The most CPUs that each replica can reserve, given each node's free ones. Ray takes integers, or parts of 1."""
    sizes = [*range(int(max(free_cpus, default=0)), 0, -1), 1 / 2, 1 / 4, 1 / 8]
    for size in sizes:
        if sum(cpus // size for cpus in free_cpus) >= num_replicas:
            return size
    raise OptionError(f"The Ray cluster has {sum(free_cpus):g} free CPUs, too few for {num_replicas} replicas.")


def prefixes(request: GenerationRequest) -> list[int]:
    """Hashes of ever longer beginnings of the prompt.

    None ends within the tools or the system prompt: many conversations share those, so every replica soon has them.
    """
    prompt = request.prompts[0]
    digest = xxhash.xxh3_64(to_json(request.params.cache_salt))
    if isinstance(prompt, Conversation):
        num_system = next((i for i, m in enumerate(prompt.messages) if m["role"] not in ("system", "developer")), 0)
        digest.update(to_json([prompt.tools, prompt.messages[:num_system]]))
        texts = [_as_bytes(message["content"]) for message in prompt.messages[num_system:][:_MOST_STEPS]]
    else:
        texts = [to_json(prompt)]
    hashes = []
    for step in _steps(texts):
        digest.update(step)
        hashes.append(digest.intdigest())
        if len(hashes) == _MOST_STEPS:
            break
    return hashes


def _as_bytes(content: str | list[Json]) -> bytes:
    """A content's text, with a hash in place of each image."""
    if isinstance(content, str):
        return content.encode()
    return b"".join(
        part["text"].encode() if "text" in part else xxhash.xxh3_64_digest(part["image_url"].encode())
        for part in content
    )


def _steps(texts: list[bytes]) -> Iterator[bytes]:
    return (text[start : start + _STEP_BYTES] for text in texts for start in range(0, len(text), _STEP_BYTES))


class Router:
    """Chooses a replica for each request.

    A request follows its longest known prefix, unless that replica has `slack` more sequences than the least busy.
    """

    def __init__(self, num_replicas: int, slack: int) -> None:
        self.busy = [0] * num_replicas  # sequences in progress, which the caller counts
        self._slack = slack
        self._holders: OrderedDict[int, int] = OrderedDict()  # by prefix; the oldest first
        self._last_new = -1

    def choose(self, hashes: list[int], candidates: Collection[int]) -> int:
        least = min(self.busy[replica] for replica in candidates)
        holder = next((self._holders[key] for key in reversed(hashes) if self._holders.get(key) in candidates), None)
        if holder is None or self.busy[holder] > least + self._slack:
            idlest = [replica for replica in candidates if self.busy[replica] == least]
            holder = self._last_new = min(idlest, key=lambda replica: (replica - self._last_new - 1) % len(self.busy))
        for key in hashes:
            self._holders[key] = holder
            self._holders.move_to_end(key)
        while len(self._holders) > _MOST_PREFIXES:
            self._holders.popitem(last=False)
        return holder
