"""Two ways to try a drafter: python examples/drafters.py [MODEL]"""

import sys
from collections.abc import Sequence
from itertools import pairwise

from outrider import LLM, SamplingParams
from outrider.speculation import Context, Draft, Proposer, SpeculativeDecoder, Verified

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "import os\nimport sys\nimport"


class Bigram(Proposer):
    """Guesses that each token is followed by what followed it last time."""

    def new_state(self, context: Context) -> dict[int, int]:
        return dict(pairwise(context.tokens))

    def after_verify(self, outcomes: Sequence[Verified]) -> None:
        for outcome in outcomes:  # only the new tokens, so that a step costs the same in a long context
            outcome.context.state.update(pairwise(outcome.context.tokens[outcome.start :]))

    def propose(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            follower, token = draft.context.state, draft.context.tokens[-1]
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
