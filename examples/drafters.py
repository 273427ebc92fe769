"""Two ways to try a drafter: python examples/drafters.py [MODEL]"""

import sys
from collections.abc import Sequence
from itertools import pairwise

from outrider import LLM, SamplingParams
from outrider.speculation import Draft, Proposer, SpeculativeDecoder

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "import os\nimport sys\nimport"


class Bigram(Proposer):
    """Guesses that each token is followed by what followed it last time."""

    def propose(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            tokens = draft.context.tokens
            follower = dict(pairwise(tokens))
            token = tokens[-1]
            while draft.wants_more and token in follower:
                token = follower[token]
                draft.add(token)


# In the engine, a drafter changes the speed and never the tokens.
with LLM(MODEL, speculate=Bigram(), draft_tokens=3) as llm:
    [result] = llm.generate(PROMPT, SamplingParams(max_tokens=48, temperature=0))
    print(f"bigrams: {result.stats.accepted_by_depth} of {result.stats.drafted_by_depth} accepted, by depth")

# The classic rule takes any two models that give distributions. Here, 4-bit weights draft for 8-bit ones.
with LLM(MODEL, weights="q4") as small, LLM(MODEL, weights="q8") as large:
    decoder = SpeculativeDecoder(small, large, draft_tokens=4, seed=0)
    decoder.generate(large.tokenize(PROMPT), max_tokens=24)
    print(f"4 bits for 8: {decoder.stats.acceptance_rate:.0%} accepted")
