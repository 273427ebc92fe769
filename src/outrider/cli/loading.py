"""Loads a model, after finding the mistakes that need no weights: those may take minutes to download."""

from outrider.checkpoints import open_checkpoint
from outrider.cli import output
from outrider.options import EngineOptions
from outrider.service import Progress, Service, plan_memory
from outrider.service.prompts import Prompts


class Preview:
    """What is known of a model from its small files."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        self.plan = plan_memory(model, options)
        self.prompts = Prompts(open_checkpoint(model), self.plan.circuit.vocab_size)


def load(model: str, options: EngineOptions, preview: Preview | None = None) -> Service:
    service = Service(model, options, Progress(), prompts=preview.prompts if preview else None)
    output.note(service.summary)
    return service
