"""From a row of logits to a token and its logprobs, on the native sampler."""

import time

from outrider.backends import Floats
from outrider.backends.native import SAMPLER_BYTES_PER_TOKEN, Device, Sampler
from outrider.engine.request import Logprobs, Request
from outrider.errors import RequestError
from outrider.host import reserve


class Sampling:
    """Only ids below `num_tokens` are picked: an embedding often has more rows than its tokenizer has tokens."""

    def __init__(self, device: Device, vocab_size: int, num_tokens: int) -> None:
        self.seconds = 0.0  # in the native sampler
        self._device = device
        self._num_tokens = num_tokens
        self.scratch = reserve(self.scratch_bytes(vocab_size))

    @staticmethod
    def scratch_bytes(vocab_size: int) -> int:
        return SAMPLER_BYTES_PER_TOKEN * vocab_size

    def new_sampler(self, request: Request) -> Sampler:
        params = request.params
        assert params.seed is not None
        return Sampler(
            self._device,
            self._num_tokens,
            request.prompt,
            temperature=params.temperature or 0.0,
            top_k=params.top_k or 0,
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            seed=params.seed % 2**64,
            presence_penalty=params.presence_penalty or 0.0,
            frequency_penalty=params.frequency_penalty or 0.0,
            repetition_penalty=params.repetition_penalty or 1.0,
            bias=[(token, bias) for token, bias in (params.logit_bias or {}).items() if token < self._num_tokens],
        )

    def pick(self, sampler: Sampler, logits: Floats, position: int, mask: bytes | None = None) -> int:
        """Also counts the token toward the penalties."""
        began = time.perf_counter()
        token = sampler.pick(logits, position, self.scratch, mask)
        self.seconds += time.perf_counter() - began
        if token < 0:
            raise RequestError(
                f"No token can be picked for position {position}: its logits are not finite. The weights may be "
                "damaged, K or V may have overflowed (try kv_cache_dtype f32), or logit_bias may ban every token"
                f"{' that the grammar allows' if mask else ''}."
            )
        sampler.observe(token)
        return token

    def logprobs(self, sampler: Sampler, logits: Floats, token: int, count: int) -> Logprobs:
        total = sampler.log_sum_exp(logits)
        top = sampler.likeliest(logits, count, self.scratch)
        return Logprobs(float(logits[token]) - total, [(rival, float(logits[rival]) - total) for rival in top])
