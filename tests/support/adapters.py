"""Writes adapters with PEFT itself."""

import warnings

import torch
from peft import LoraConfig, get_peft_model

from tests.support.oracle_torch import load_model


def write_adapter(model, folder, seed=0, **config):
    """Gives PEFT's model, not merged. A new adapter changes nothing, so all that training would move is moved."""
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
        adapted = get_peft_model(load_model(model), LoraConfig(**settings))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.04 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted.eval()
