"""The drafters that are published apart from their models. Each becomes the head of its target's circuit."""

from dataclasses import replace

from outrider.checkpoints import Checkpoint, read_checkpoint
from outrider.checkpoints.drafters import DrafterName
from outrider.circuit import Circuit
from outrider.errors import CheckpointError
from outrider.models.config import Config
from outrider.models.drafters import assistant, dflash, dflash_gguf, mtp_file
from outrider.models.drafters.dflash_settings import is_block_drafter, read_settings

_GGUF_MAPPINGS = mtp_file.GGUF_MAPPINGS | {"dflash": dflash_gguf.map_dflash, "gemma4-assistant": assistant.map_gguf}


def open_drafter(name: DrafterName) -> Checkpoint:
    """Reads its config or its header, and no weights."""
    checkpoint = read_checkpoint(name.name, _GGUF_MAPPINGS, name.revision)
    checkpoint.check_quantisation()
    return checkpoint


def attach_drafter(drafter: Checkpoint, target: Checkpoint, circuit: Circuit) -> Circuit:
    """The target's circuit, with this drafter in place of any head of its own. Its tensors' names start with `mtp.`"""
    config, circuit = Config(drafter.config, drafter.name), circuit.without_head()
    if is_block_drafter(config):
        settings = read_settings(config, circuit.vocab_size)
        kind, attached = settings.kind, dflash.attach(settings, circuit)
    elif config.get("model_type") in assistant.MODEL_TYPES:
        kind, attached = "Gemma 4's assistant", assistant.attach(config, circuit)
    elif config.get(mtp_file.MARK):
        kind, attached = "an MTP head", mtp_file.attach(drafter, target, circuit)
    else:
        raise CheckpointError(
            f"{drafter.name} has no head.json, so it is not a head that `outrider train-head` wrote, and it is none of "
            "DFlash, DFlash2, DSpark and Gemma 4's assistant. If it is a smaller model, give it as draft_model."
        )
    return replace(attached, draft_source=f"{kind}, from {drafter.name}")
