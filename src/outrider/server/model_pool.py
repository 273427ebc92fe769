"""Several models in one server. A request loads the one that it names, and holds it until it is answered."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from fastapi import HTTPException

from outrider.checkpoints.hub_name import LATEST
from outrider.checkpoints.local_names import find_name
from outrider.checks import shown
from outrider.errors import CheckpointError
from outrider.loading.card import ModelCard
from outrider.server.catalog import Catalog, Entry, Prepared
from outrider.server.client import EngineClient, EngineLoad, ModelInfo
from outrider.server.failures import UnknownModelError
from outrider.server.loader import Loader, load_error, report_failure
from outrider.server.on_demand import OnDemandModel
from outrider.server.residency import Claim, Residency, Resident, Room
from outrider.server.served import LoadedModel, ServedModel

_MOST_NAMED = 20  # in an error


@dataclass
class _Stay:
    """A resident's time in memory."""

    keep_alive: float
    loading: "asyncio.Task[str | None]"  # gives the reason for a failure
    unloading: "asyncio.Task[None] | None" = None
    timer: asyncio.TimerHandle | None = None
    expires_at: float = math.inf


class ModelPool:
    """The `ServedModels` that come and go. All but `close` belongs to the event loop."""

    engine_label, may_see_images = "model", True

    def __init__(self, catalog: Catalog, idle_seconds: float) -> None:
        options = catalog.terms.options
        self._catalog, self._idle_seconds, self._loader = catalog, idle_seconds, Loader(options.threads)
        self._residency = Residency[Entry](Room(options.memory or 0, int(options.gpu_memory or 0)))
        self._stays: dict[Resident[Entry], _Stay] = {}
        self._grants: dict[Claim[Entry], asyncio.Future[_Stay | None]] = {}
        self._planners = ThreadPoolExecutor(4, "outrider-catalog")
        self._unlisted: set[Entry] = set()  # those that a listing has found no use for
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def is_ready(self) -> bool:
        return not self._loader.is_closed

    async def get(self, name: str | None, keep_alive: float | None = None) -> ServedModel:
        entries = self._catalog.entries
        entry = entries.get(name or "") or entries.get((name or "").removesuffix(f":{LATEST}"))
        if entry is None or not await asyncio.to_thread(self._catalog.is_current, entry):
            entry = self._choose(name, await self._look())
        try:
            return OnDemandModel(self, entry, entry.prepared or await self._prepare(entry), keep_alive)
        except Exception as error:
            fault = report_failure(entry, error)
            if isinstance(error, CheckpointError) and not self._catalog.is_named:  # it is in no list
                raise UnknownModelError(f"The model {shown(name)} was not found among those served. {fault}") from None
            raise load_error(fault, is_closed=not self.is_ready) from None

    async def listed(self) -> list[ServedModel]:
        """One that cannot be loaded is listed only if the command named it."""
        models: list[ServedModel] = []
        for entry in (await self._look()).values():
            if not entry.prepared and entry not in self._unlisted:
                try:
                    await self._prepare(entry)
                except Exception as error:  # no one model's files may fail the list
                    report_failure(entry, error, level=logging.INFO)
                    self._unlisted.add(entry)
            if entry.prepared or self._catalog.is_named:
                blank = Prepared(ModelCard(), ModelInfo(entry.name, 0, 0), self._catalog.terms.options)
                models.append(OnDemandModel(self, entry, entry.prepared or blank))
        return models

    def loaded(self) -> list[LoadedModel]:
        return [
            LoadedModel(
                OnDemandModel(self, resident.model, resident.model.prepare()),
                time.time() + stay.keep_alive if resident.num_users else stay.expires_at,
            )
            for resident, stay in self._stays.items()
            if not (resident.is_loading or resident.is_unloading)
        ]

    async def loads(self) -> dict[int | str, EngineLoad]:
        """Requests that wait for a model count among its waiting sequences, whether it is loaded or not."""
        loads: dict[int | str, EngineLoad] = {}
        for entry, client in list(self._loader.clients.items()):
            for load in (await client.loads()).values():
                loads[entry.name] = load
        for claim in self._grants:
            if not claim.resident or claim.resident.is_loading:
                load = loads.get(claim.model.name, EngineLoad(0, 0, 0))
                loads[claim.model.name] = load._replace(waiting_sequences=load.waiting_sequences + 1)
        return loads

    def close(self) -> None:
        self._loader.close()
        if self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._advance)

    @asynccontextmanager
    async def lease(self, entry: Entry, info: ModelInfo, keep_alive: float | None) -> AsyncIterator[EngineClient]:
        """The model's client. Until the block ends, the model stays."""
        self._loop, claim = asyncio.get_running_loop(), Claim(entry, Room(info.memory_bytes, info.gpu_bytes))
        granted = self._grants[claim] = self._loop.create_future()
        self._residency.claim(claim)
        try:
            self._advance()
            stay = await granted
            if stay and keep_alive is not None:
                stay.keep_alive = keep_alive
            fault = await asyncio.shield(stay.loading) if stay else None
            if fault or not self.is_ready:
                raise load_error(fault or "", is_closed=not self.is_ready)
            yield self._loader.clients[entry]
        finally:
            del self._grants[claim]
            self._residency.release(claim)
            self._advance()

    async def unload(self, entry: Entry) -> None:
        if entry in self._residency.residents and (unloading := self._dismiss(entry, "as was asked").unloading):
            await asyncio.shield(unloading)

    async def _look(self) -> dict[str, Entry]:
        """The catalog's entries as they are now. The models that it has lost leave."""
        await asyncio.to_thread(self._catalog.look)
        entries = self._catalog.entries
        self._unlisted.intersection_update(entries.values())
        for entry in list(self._residency.residents):
            if entry is not entries.get(entry.name):
                self._dismiss(entry, "as its files have changed or gone")
        return entries

    def _dismiss(self, entry: Entry, reason: str) -> _Stay:
        """Has a resident leave as soon as it is idle."""
        resident = self._residency.residents[entry]
        stay = self._stays[resident]
        stay.keep_alive = 0
        if resident.is_idle:
            self._expire(resident, reason)
        return stay

    def _choose(self, name: str | None, entries: dict[str, Entry]) -> Entry:
        if len(entries) == 1 and (not name or self._catalog.terms.is_alone):
            return next(iter(entries.values()))
        if name and (found := find_name(name, entries)):
            return entries[found]
        names = [name for name, entry in entries.items() if entry not in self._unlisted]
        choices = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
        hint = f"This server has {choices}." if names else "This server has none."
        hint += "" if self._catalog.is_named else " `outrider pull MODEL` adds one."
        if not name:
            raise HTTPException(400, f"model is required. {hint}")
        raise UnknownModelError(f"The model {shown(name)} was not found. {hint}")

    async def _prepare(self, entry: Entry) -> Prepared:
        """It has threads of its own, so that no request to a model that is ready waits for one."""
        return await asyncio.get_running_loop().run_in_executor(self._planners, entry.prepare)

    def _advance(self) -> None:
        """Does what the residency decides. Every change ends here."""
        if not self.is_ready:
            for granted in self._grants.values():
                if not granted.done():
                    granted.set_result(None)
            return
        moves = self._residency.decide()
        for resident in moves.loads:
            self._stays[resident] = _Stay(self._idle_seconds, asyncio.create_task(self._load(resident)))
        for resident in moves.unloads:
            self._stays[resident].unloading = asyncio.create_task(self._unload(resident, "to make room"))
        for claim in moves.grants:
            if claim.resident and not self._grants[claim].done():  # it is done if its request was cancelled
                self._grants[claim].set_result(self._stays[claim.resident])
        for resident, stay in self._stays.items():
            self._set_timer(resident, stay)

    def _set_timer(self, resident: Resident[Entry], stay: _Stay) -> None:
        if stay.timer and not resident.is_idle:
            stay.timer.cancel()
            stay.timer, stay.expires_at = None, math.inf
        elif resident.is_idle and not stay.timer and stay.keep_alive < math.inf:
            stay.expires_at = time.time() + stay.keep_alive
            stay.timer = asyncio.get_running_loop().call_later(
                stay.keep_alive, self._expire, resident, "as it was idle"
            )

    def _expire(self, resident: Resident[Entry], reason: str) -> None:
        if not self.is_ready:  # `close` unloads all, and leaves their timers
            return
        resident.is_unloading = True
        self._stays[resident].unloading = asyncio.create_task(self._unload(resident, reason))
        self._advance()

    async def _load(self, resident: Resident[Entry]) -> str | None:
        fault = await self._loader.load(resident.model)
        resident.is_loading = False
        if fault:
            self._forget(resident)
        self._advance()
        return fault

    async def _unload(self, resident: Resident[Entry], reason: str) -> None:
        try:
            await self._loader.unload(resident.model, reason)
        finally:
            self._forget(resident)
            self._advance()

    def _forget(self, resident: Resident[Entry]) -> None:
        self._residency.remove(resident)
        del self._stays[resident]
