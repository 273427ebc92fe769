"""An MTP head in a GGUF file of its own, which has the whole model's metadata and only the last block's tensors."""

from dataclasses import replace
from functools import partial
from typing import Any

from outrider.checkpoints import Checkpoint, GgufMapping, Metadata, Views
from outrider.circuit import Circuit
from outrider.errors import CheckpointError
from outrider.models import FAMILIES, build_circuit
from outrider.models.drafters.fitting import check_sizes, misfit

MARK = "is_mtp_file"  # in the config of one


def _map_head(mapping: GgufMapping, meta: Metadata, views: Views) -> dict[str, Any]:
    block = f"blk.{meta.count('block_count') - 1}."
    if not views.is_stored(f"{block}nextn.eh_proj.weight"):
        raise CheckpointError(f"{meta.model} has no MTP head. If it is a smaller model, give it as draft_model.")
    views.need_only(block)
    config = mapping(meta, views) | {MARK: True}
    return config if views.is_stored("token_embd.weight") else config | {"vocab_size": meta.get("vocab_size")}


GGUF_MAPPINGS: dict[str, GgufMapping] = {
    name: partial(_map_head, mapping) for family in FAMILIES for name, mapping in family.gguf_architectures.items()
}


def attach(head: Checkpoint, target: Checkpoint, circuit: Circuit) -> Circuit:
    """The target may be in any format. Its own graphs never depend on the head's file."""
    vocab_size = head.config.get("vocab_size") or circuit.vocab_size
    whole = build_circuit(replace(head, config={**head.config, "vocab_size": vocab_size}))
    if whole.family != circuit.family or not whole.draft:
        raise misfit(head.name, f"it is the head of a {whole.family}, and this one is a {circuit.family}")
    check_sizes(head.name, whole.width, vocab_size, circuit)
    wide = build_circuit(_promising_a_head(target)).wide_forward if whole.wide_forward else None
    attached = replace(circuit, draft=whole.draft, wide_forward=wide)
    if attached.draft_width != whole.draft_width:
        raise misfit(head.name, "it reads another number of residual streams")
    return attached


def _promising_a_head(target: Checkpoint) -> Checkpoint:
    config, promise = target.config, {"num_mtp_layers": 1}
    nested = {"text_config": config["text_config"] | promise} if config.get("text_config") else {}
    return replace(target, config={**config, **promise, **nested})
