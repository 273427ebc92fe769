"""Reads adapter_config.json."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from outrider.checks import shown
from outrider.errors import CheckpointError

CONFIG_FILE = "adapter_config.json"
AS_MODEL_ADVICE = " It is a LoRA adapter: name its base model, and give this as lora."
_UNREAD = {
    "alora_invocation_tokens": "activated LoRA, which cannot be merged",
    "arrow_config": "routing between adapters",
    "kasa_config": "KaSA",
    "layer_replication": "repeated layers",
    "lora_bias": "a bias in lora_B",
    "trainable_token_indices": "trainable tokens",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
}
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal")  # the others, such as PiSSA, change the base model too


@dataclass(frozen=True)
class AdapterConfig:
    """The settings that decide what an adapter's tensors mean. The tensors themselves show ranks, targets and DoRA."""

    base_model: str | None
    alpha: float
    alpha_patterns: tuple[tuple[re.Pattern[str], float], ...]
    is_rank_stabilised: bool
    keeps_tying: bool  # a tied LM head follows the embedding
    parameters: tuple[str, ...]  # the ends of the names of targets that are no modules, such as fused experts
    modules: tuple[str, ...]  # the same for modules, if every layer's are meant

    @classmethod
    def read(cls, name: str, values: Mapping[str, Any]) -> Self:
        def bad(key: str, expected: str) -> CheckpointError:
            return CheckpointError(f"In the {CONFIG_FILE} of {name}, {key} is {shown(values.get(key))}, {expected}.")

        def number(key: str, value: Any) -> float:
            if type(value) not in (int, float) or not abs(value) < 1e30:
                raise bad(key, "but each alpha must be a number")
            return float(value)

        def names(key: str) -> tuple[str, ...]:
            value = values.get(key)
            return tuple(map(str, value)) if isinstance(value, list) else ()

        if values.get("peft_type") != "LORA":
            raise bad("peft_type", "but Outrider merges only LORA")
        for key, feature in _UNREAD.items():
            if values.get(key):
                raise bad(key, f"but Outrider does not implement {feature}")
        if not isinstance(start := values.get("init_lora_weights"), bool | None) and start not in _PLAIN_STARTS:
            raise bad("init_lora_weights", "which may change the base model too. Convert it to plain LoRA with PEFT")
        try:
            alphas = (values.get("alpha_pattern") or {}).items()
            patterns = [(re.compile(rf"(.*\.)?({key})$"), number("alpha_pattern", alpha)) for key, alpha in alphas]
        except (AttributeError, re.error):
            raise bad("alpha_pattern", "but must map regular expressions to numbers") from None
        is_everywhere = values.get("layers_to_transform") in (None, []) and not values.get("exclude_modules")
        base_model = values.get("base_model_name_or_path")
        return cls(
            base_model if isinstance(base_model, str) else None,
            number("lora_alpha", values.get("lora_alpha", 8)),
            tuple(patterns),
            bool(values.get("use_rslora")),
            bool(values.get("ensure_weight_tying")),
            names("target_parameters"),
            names("target_modules") if is_everywhere else (),
        )

    def scale(self, target: str, rank: int) -> float:
        """What a module's or a parameter's B times A is multiplied by."""
        alpha = next((alpha for pattern, alpha in self.alpha_patterns if pattern.match(target)), self.alpha)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)


def is_among(name: str, endings: tuple[str, ...]) -> bool:
    """PEFT's rule for a list of targets."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)
