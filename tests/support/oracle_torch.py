"""Writes and runs checkpoints with transformers. Nothing here uses Outrider."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig


def write_checkpoint(folder, case):
    config_file = folder / "config.json"
    config_file.write_text(json.dumps(case.config))
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForImageTextToText if "vision_config" in case.config else AutoModelForCausalLM
    model = auto.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(_draw(name, parameter, generator))
    model.to(getattr(torch, case.dtype)).save_pretrained(folder, max_shard_size=case.shard_bytes)
    if case.verbatim:
        config_file.write_text(json.dumps(case.config))


def _draw(name, parameter, generator):
    """A fresh model has neutral norms, zero biases and flat attention, which would hide most faults."""
    noise = torch.randn(parameter.shape, generator=generator)
    if parameter.ndim > 1:
        return noise * parameter.shape[-1] ** -0.5 * (1.5 if name.endswith(("q_proj.weight", "k_proj.weight")) else 1)
    if name.endswith("A_log"):  # some heads forget in a few tokens, and some in hundreds
        return torch.linspace(-5, 0, len(noise)) + 0.3 * noise
    return 0.3 * noise + (parameter.data if "norm" in name else 0)


def load_model(model):
    has_vision = "vision_config" in PreTrainedConfig.get_config_dict(model)[0]
    auto = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    loaded, report = auto.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    return loaded


@torch.inference_mode()
def logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@torch.inference_mode()
def greedy(model, prompt, num_tokens):
    """Goes on past end tokens, and ignores generation_config.json."""
    tokens, new, cache = [], prompt, None
    for _ in range(num_tokens):
        output = model(torch.tensor([new]), cache=cache, use_cache=True)
        new, cache = [int(output.logits[0, -1].argmax())], output.cache
        tokens += new
    return tokens
