"""Steps an engine from the test's own thread, so that each request arrives at a known step."""

from collections import Counter
from dataclasses import dataclass

from outrider import SamplingParams
from outrider.circuit import FORWARD
from outrider.engine import Outputs
from outrider.loading import ModelFiles, Progress
from outrider.options import EngineOptions
from outrider.service import Generation, GenerationRequest, Service
from outrider.text import Prompt


@dataclass(frozen=True)
class Job:
    prompt: list[int] | Prompt
    params: SamplingParams | None = None  # None asks for the prompt's logits
    arrival: int = 0  # in steps


def open_service(model, **options):
    return Service(ModelFiles(model), EngineOptions(**{"threads": 1, "memory": "1GiB"} | options), Progress(False))


def prepare(service, prompt, params, *, streams=False):
    """A generation that is checked, but not started."""
    [generation] = service.prepare(GenerationRequest([prompt], params, streams))
    return generation


def add(service, prompt, params, *, streams=False):
    """A generation that runs when the test steps the engine."""
    generation = prepare(service, prompt, params, streams=streams)
    service.engine.add(generation.engine_request())
    return generation


def run_jobs(service, jobs):
    """A result, or an array of logits, for each job."""
    engine, requests = service.engine, [_request(service, job) for job in jobs]
    step = 0
    while step <= max(job.arrival for job in jobs) or not engine.is_idle:
        for job, request in zip(jobs, requests, strict=True):
            if job.arrival == step:
                engine.add(request)
        engine.step()
        step += 1
    assert_nothing_is_held(engine)
    return [_outcome(request.listener) for request in requests]


def assert_nothing_is_held(engine):
    scheduler = engine.scheduler
    assert scheduler.slots.num_free == scheduler.slots.size
    assert scheduler.num_free_blocks == engine.runner.plan.capacity.kv_blocks
    assert_blocks_are_accounted_for(engine)


def assert_blocks_are_accounted_for(engine):
    held = [block for sequence in engine.scheduler.running for block in sequence.blocks]
    if engine.cache:
        index = engine.cache.index
        cached = [block for node in index.tree.nodes for block in node.blocks + node.snapshot]
        assert len(cached) == index.used_blocks <= index.budget_blocks
        held += cached
    assert Counter(held) == engine.scheduler.blocks.references


def output_of(result):
    """All of a result that the promise covers."""
    return result.token_ids, result.text, result.finish_reason, result.logprobs, result.top_logprobs


def poison(service):
    """Fills every pool with NaN, so that reading what was never written shows."""
    for pool in service.engine.runner.pools.values():
        pool[...] = 0xFF


def _request(service, job):
    if job.params:
        return prepare(service, job.prompt, job.params).engine_request()
    params = SamplingParams(seed=0)
    return Generation(job.prompt, params, Outputs(logit_rows=len(job.prompt))).engine_request()


def _outcome(generation):
    result = generation.result()
    return result if generation.logits is None else generation.logits


def watch_steps(service):
    """Returns a list that gets each batch that the target runs."""
    runner, batches = service.engine.runner, []
    step = runner.step
    runner.step = lambda batch: batches.append(batch) or step(batch)
    return batches


def simulate_clock(service):
    """Makes adaptive depth the same on any machine: a step takes 10 ms and 0.5 more for each row, and a guess none."""
    runner, speculator, now = service.engine.runner, service.engine.speculator, [0.0]
    step = runner.step

    def timed(batch):
        now[0] += 0.01 + 0.0005 * sum(len(chunk.tokens) for chunk in batch.chunks) if batch.graph == FORWARD else 0
        return step(batch)

    runner.step, speculator._clock = timed, lambda: now[0]


def watch_drafts(service, sits_out=lambda length: False):
    """Returns a dict that gets each draft, by the tokens before it."""
    [drafter] = service.engine.speculator.drafters
    propose, seen = drafter.propose, {}

    def watched(drafts):
        drafts = [draft for draft in drafts if not sits_out(len(draft.context.tokens))]
        if drafts:
            propose(drafts)
        seen.update((tuple(draft.context.tokens), list(draft.tokens)) for draft in drafts)

    drafter.propose = watched
    return seen
