"""Writes adapters with PEFT itself, and says what it computes with them."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.oracle_torch import load_model, logits


def write_adapter(model, folder, seed=0, **config):
    """A fresh adapter changes nothing, so all that training would move is moved at random."""
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
        adapted = get_peft_model(load_model(model), LoraConfig(**settings))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.04 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return folder


def load_adapted(model, adapter):
    """Not merged, so that the adapter runs as it was trained."""
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(load_model(model), adapter).eval()


def peft_logits(model, adapter, tokens):
    return logits(load_adapted(model, adapter), tokens)
