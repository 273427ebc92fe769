"""Tries a new head in the engine, on the held-out prompts, in turns with plain decoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from outrider.loading import ModelFiles, Progress
from outrider.options import EngineOptions
from outrider.results import Result
from outrider.service import GenerationRequest, Service
from outrider.speculation.speculator import Speculator
from outrider.training.corpus import Text
from outrider.training.writer import plain_sampling


@dataclass(frozen=True)
class Trial:
    """A head's speed in the engine, against plain decoding."""

    num_prompts: int
    plain_rate: float  # tokens per second
    drafted_rate: float
    is_exact: bool


def try_head(
    files: ModelFiles, options: EngineOptions, head: Path, texts: Sequence[Text], should_go_on: Callable[[], bool]
) -> Trial:
    """Times a head on at least one prompt. One engine serves both ways, so that the model need not fit twice."""
    plain: list[Result] = []
    drafted: list[Result] = []
    options = replace(options, speculate="mtp", draft_head=head, prefix_cache=False, max_seqs=1)
    with Service(files, options, Progress()) as service:
        ways = [(Speculator([], service.prompts.vocab_size, None), plain), (service.engine.speculator, drafted)]
        service.logits(texts[0].tokens[:1].tolist(), 1)  # brings the weights into memory
        for text in texts:
            params = plain_sampling(len(text.tokens) - text.prompt_tokens + 1, 0)
            for service.engine.speculator, results in ways:
                request = GenerationRequest([text.tokens[: text.prompt_tokens].tolist()], params)
                results.append(service.submit(request)[0].result())
            if not should_go_on():
                break
    is_exact = all(one.token_ids == other.token_ids for one, other in zip(plain, drafted, strict=True))
    return Trial(len(plain), _decode_rate(plain), _decode_rate(drafted), is_exact)


def _decode_rate(results: Sequence[Result]) -> float:
    return sum(len(result.token_ids) - 1 for result in results) / sum(result.stats.decode_seconds for result in results)
