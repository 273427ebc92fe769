"""Loads a model, after finding the mistakes that need no weights: those may take minutes to download."""

from outrider.cli import output
from outrider.loading import ModelFiles, Progress, plan_memory
from outrider.options import EngineOptions
from outrider.service import Service
from outrider.service.prompts import Prompts


class Preview:
    """What is known of a model from its small files."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        self.files = ModelFiles(model)
        self.plan = plan_memory(self.files, options)
        self.prompts = Prompts(self.files.checkpoint, self.plan.circuit.vocab_size, self.files.tokenizer)


def load(model: str, options: EngineOptions, preview: Preview | None = None) -> Service:
    service = Service(
        preview.files if preview else ModelFiles(model),
        options,
        Progress(),
        prompts=preview.prompts if preview else None,
    )
    output.note(service.summary)
    return service
