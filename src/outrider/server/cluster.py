"""Replicas on Ray Serve, behind the server's own process.

Each replica is an application of its own: Serve places and restarts it, and the choice between them is ours.
"""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import socket
import threading
from collections.abc import AsyncGenerator, Awaitable, Iterator, Sequence
from typing import Any

import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from outrider.errors import OptionError, OutriderError
from outrider.options import EngineOptions
from outrider.server import local_ray
from outrider.server.client import EngineLoad, ModelInfo, PoolingRequest, Started, UnavailableError
from outrider.server.replica import Replica, machine_budget_bytes
from outrider.server.routing import Router, cpus_per_replica, prefixes
from outrider.service import Delta, GenerationRequest, Pooled
from outrider.text import Conversation

_POLL_SECONDS, _SILENCE_SECONDS, _CLOSE_SECONDS = 0.5, 3, 60
_LOST = (RayError, RayServeException, UnavailableError, TimeoutError)
_QUIET = {"log_level": "ERROR", "enable_access_log": False}


@contextlib.contextmanager
def open_cluster(model: str, options: EngineOptions, num_replicas: int, address: str | None) -> Iterator["Cluster"]:
    """Starts replicas, on a running Ray cluster or on a new local one.

    For a local one, `local_ray.prepare_environment` must have run before this module was imported.
    """
    logging.getLogger("ray.serve").disabled = True  # it ignores `logging_config` in this process
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        if address is None:
            local_ray.start(num_replicas)
            # Fixed now, or a replica that comes back would count its neighbours' memory as gone.
            options = dataclasses.replace(options, memory=machine_budget_bytes(options))
            num_cpus = 1.0
        else:
            _connect(address)
            options = options.for_unlike_machines()
            free = [node.get("CPU", 0) for node in available_resources_per_node().values()]
            num_cpus = cpus_per_replica(free, num_replicas)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        deployment = serve.deployment(Replica).options(
            ray_actor_options={"num_cpus": num_cpus},
            max_ongoing_requests=10_000,  # the server bounds its own queue
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config=_QUIET,
        )
        prefix, targets = f"outrider-{secrets.token_hex(4)}", []
        for index in range(num_replicas):
            name, application = f"{prefix}-{index}", deployment.bind(model, options, num_cpus, address is None)
            targets.append(serve.RunTarget(application, name, route_prefix=None))
            if address is not None:
                stack.callback(serve.delete, name)
        try:
            handles = serve.run_many(targets)
        except RuntimeError:
            raise OptionError("A replica did not start. Is this version of Outrider on every node?") from None
        yield stack.enter_context(contextlib.closing(Cluster(handles)))


def _connect(address: str) -> None:
    try:
        if address != "auto":  # Ray would retry for many minutes
            name, _, port = address.rpartition(":")
            socket.create_connection((name.strip("[]"), int(port)), timeout=_SILENCE_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, OverflowError, ValueError, RuntimeError, RayError) as error:
        raise OptionError(f"Cannot join the Ray cluster at {address}: {error}.") from None


class Cluster:
    """An `EngineClient` for replicas. A request whose replica is lost before its first output runs on another."""

    def __init__(self, handles: Sequence[Any]) -> None:
        answers = [_checked(answer.result()) for answer in [handle.describe.remote() for handle in handles]]
        models: list[ModelInfo] = [model for model, _ in answers]
        self.summaries: list[str] = [summary for _, summary in answers]
        self.model_info = ModelInfo(
            models[0].name,
            min(model.max_context for model in models),
            sum(model.max_seqs for model in models),
            all(model.sees_images for model in models),
            sum(model.memory_bytes for model in models),
        )
        self._handles, self._streams = handles, [handle.options(stream=True) for handle in handles]
        self._router = Router(len(handles), slack=models[0].max_seqs)
        self._loads = {index: self._ask_load(index) for index in range(len(handles))}  # None while it is down
        self._closed = threading.Event()
        self._watchers = [threading.Thread(target=self._watch, args=[index], daemon=True) for index in self._loads]
        for watcher in self._watchers:
            watcher.start()

    @property
    def is_ready(self) -> bool:
        return any(self._loads.values())

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        for answer in [self._handles[index].close.remote() for index in self._up()]:
            with contextlib.suppress(*_LOST):
                answer.result(timeout_s=_CLOSE_SECONDS)
        for watcher in self._watchers:
            watcher.join()

    async def run(self, request: GenerationRequest) -> AsyncGenerator[Started | list[Delta], None]:
        hashes, untried = await asyncio.to_thread(prefixes, request), set(self._loads)
        has_started = has_output = False
        while untried and not has_output and not self._closed.is_set():
            index = self._router.choose(hashes, untried & self._up() or untried)
            untried.remove(index)
            self._router.busy[index] += request.num_choices
            stream = self._streams[index].run.remote(request)
            try:
                started = _checked(await self._unless_down(index, anext(stream)))
                if not has_started:
                    has_started = True
                    yield started
                async for item in stream:
                    deltas, has_output = _checked(item), True
                    yield deltas
                return
            except _LOST:
                continue
            finally:
                self._router.busy[index] -= request.num_choices
                stream.cancel()
        raise UnavailableError("The server is shutting down." if self._closed.is_set() else "The replica was lost.")

    async def pool(self, request: PoolingRequest) -> Pooled:
        pooled: Pooled = await self._call("pool", request)
        return pooled

    async def tokenize(self, prompt: Conversation | str, add_special_tokens: bool = True) -> list[int]:
        return list(await self._call("tokenize", prompt, add_special_tokens))

    async def detokenize(self, token_ids: list[int]) -> str:
        return str(await self._call("detokenize", token_ids))

    async def loads(self) -> dict[int, EngineLoad]:
        return {index: load for index, load in self._loads.items() if load}

    def _up(self) -> set[int]:
        return {index for index, load in self._loads.items() if load}

    async def _call(self, method: str, *args: object) -> Any:
        for index in sorted(self._up(), key=self._router.busy.__getitem__):
            self._router.busy[index] += 1
            try:
                return _checked(await self._unless_down(index, self._handles[index].call.remote(method, *args)))
            except _LOST:
                continue
            finally:
                self._router.busy[index] -= 1
        raise UnavailableError("No replica is up.")

    async def _unless_down(self, index: int, answer: Awaitable[Any]) -> Any:
        """Awaits a replica's answer, but gives up if it goes down while another is up. Serve would wait for it."""
        waiting = asyncio.ensure_future(answer)
        # Serve answers a cancellation with an error, which asyncio would log if nobody took it.
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            while not (await asyncio.wait([waiting], timeout=_POLL_SECONDS))[0]:
                if self._closed.is_set() or (self.is_ready and not self._loads[index]):
                    raise TimeoutError
            return waiting.result()
        finally:
            waiting.cancel()

    def _watch(self, index: int) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            was_up, self._loads[index] = bool(self._loads[index]), self._ask_load(index)
            if was_up != bool(self._loads[index]) and not self._closed.is_set():
                logging.getLogger(__name__).warning("Replica %d is %s.", index, "down" if was_up else "back")

    def _ask_load(self, index: int) -> EngineLoad | None:
        """A replica's load, or None if it is down. Asking makes one that Serve has restarted load its model."""
        answer = self._handles[index].call.remote("loads")
        try:
            loads: dict[int, EngineLoad] = _checked(answer.result(timeout_s=_SILENCE_SECONDS))
        except (*_LOST, OutriderError, RuntimeError):
            answer.cancel()
            return None
        return loads.get(0)


def _checked(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise answer
    return answer
