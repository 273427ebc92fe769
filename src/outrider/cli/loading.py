"""Loads a model, after finding the mistakes that need no weights: those may take minutes to download."""

from functools import cached_property

from outrider.checkpoints import open_checkpoint
from outrider.cli import output
from outrider.errors import RequestError
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.service import Progress, Service, plan_memory
from outrider.service.prompts import Prompts


class Preview:
    """What is known of a model from its small files."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        self.plan = plan_memory(model, options)
        self._model = model

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(open_checkpoint(self._model), self.plan.circuit.vocab_size)

    def check_params(self, params: SamplingParams) -> None:
        if params.logit_bias:
            self.prompts.check_ids(list(params.logit_bias), "logit_bias must name token ids")
        if params.stop:
            self.prompts.need_tokenizer()

    def check_length(self, prompt: list[int]) -> None:
        context, most = self.plan.capacity.max_context, self.plan.circuit.max_context
        if len(prompt) >= context:
            problem = "leaves no room for output in" if len(prompt) == context else "is longer than"
            fix = f"Shorten it, or raise max_context (the model allows {most})." if context < most else "Shorten it."
            raise RequestError(f"The prompt has {len(prompt)} tokens, and {problem} the context of {context}. {fix}")


def load(model: str, options: EngineOptions) -> Service:
    service = Service(model, options, Progress())
    output.note(service.summary)
    return service
