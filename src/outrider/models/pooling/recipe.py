"""What a model's files say of its use: the task, the pooling, the prompts. The files are sentence-transformers'."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from outrider.checkpoints import Checkpoint
from outrider.checkpoints.shards import stays_inside
from outrider.errors import CheckpointError
from outrider.models.config import Config
from outrider.models.layers.gguf import GGUF_POOLING, RANK

_MODULES, _TEXT_SETTINGS, _MODEL_SETTINGS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# Each mode, with the flag by which older files choose it. Several are joined in this order.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling."""

    filename: str  # of its weights
    width: int
    has_bias: bool
    has_tanh: bool


@dataclass(frozen=True)
class Recipe:
    """How texts become results, around the layers."""

    task: Literal["embed", "rerank"]
    pooling: tuple[str, ...]  # modes, whose results lie side by side
    pools_prompt: bool = True
    normalises: bool = False
    dense: Dense | None = None
    has_sigmoid: bool = False  # on a score
    max_context: int | None = None
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name: what goes before a text
    default_prompt: str = ""
    dimensions: int | None = None  # the most of a vector's that are kept

    def kept(self, width: int) -> int:
        return min(width, self.dimensions or width)


def lists_pooling(checkpoint: Checkpoint) -> bool:
    """Whether the files that are here name a pooling step. It downloads nothing."""
    return GGUF_POOLING in checkpoint.config or "Pooling" in dict(_read_modules(checkpoint))


def read_recipe(checkpoint: Checkpoint) -> Recipe:
    """With no files but config.json, a classifier reranks, and any other model gives the mean of its rows."""
    config = Config(checkpoint.config, checkpoint.name)
    if GGUF_POOLING in config.values:  # it says no more. llama.cpp's server and Ollama normalise every vector
        mode = config.text(GGUF_POOLING, among=(*_MODES, RANK))
        return (
            Recipe("rerank", ("cls",), has_sigmoid=True) if mode == RANK else Recipe("embed", (mode,), normalises=True)
        )
    is_classifier = "ForSequenceClassification" in str(config.get("architectures")) and not lists_pooling(checkpoint)
    if not is_classifier:  # another program may have downloaded the weights without these
        checkpoint.need_files(_MODULES, _TEXT_SETTINGS, _MODEL_SETTINGS)
    text, model, tokenizer = (
        _read(checkpoint, name) for name in (_TEXT_SETTINGS, _MODEL_SETTINGS, "tokenizer_config.json")
    )
    modules = _read_modules(checkpoint)
    _check_modules(checkpoint, [kind for kind, _ in modules], is_classifier)
    recipe = _read_scoring(config, model) if is_classifier else _read_pooling(checkpoint, dict(modules))

    limit = text.count("max_seq_length") if text.get("max_seq_length") else tokenizer.get("model_max_length")
    section = model.section("prompts")
    prompts = {name: section.text(name, "") for name in section.values}
    default = (
        model.get("default_prompt_name") and prompts[model.text("default_prompt_name", among=(*prompts,) or ("null",))]
    )
    return replace(
        recipe,
        max_context=limit if type(limit) is int and limit > 0 else None,
        lowercases=text.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=default or "",
        dimensions=model.count("truncate_dim") if model.get("truncate_dim") else None,
    )


def _read(checkpoint: Checkpoint, filename: str) -> Config:
    return Config(checkpoint.read_json(filename) or {}, checkpoint.name, filename)


def _read_modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each step's class and folder."""
    try:
        entries = [] if (text := checkpoint.read_text(_MODULES)) is None else json.loads(text)
        return [(entry["type"].rpartition(".")[2], entry["path"].strip("/")) for entry in entries]
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        raise CheckpointError(
            f"The {_MODULES} of {checkpoint.name} is damaged: it must list modules, each with a type and a path."
        ) from None


def _check_modules(checkpoint: Checkpoint, kinds: list[str], is_classifier: bool) -> None:
    endings: list[list[str]] = [[], ["Dense"], ["Normalize"], ["Dense", "Normalize"]]
    known = [["Transformer"]] if is_classifier else [["Transformer", "Pooling", *ending] for ending in endings]
    if kinds and kinds not in known:
        raise CheckpointError(
            f"The {_MODULES} of {checkpoint.name} lists {', '.join(kinds):.200}, but Outrider implements only "
            "Transformer, then Pooling, and then perhaps one Dense, and Normalize."
        )


def _read_pooling(checkpoint: Checkpoint, folders: Mapping[str, str]) -> Recipe:
    if not folders:
        return Recipe("embed", ("mean",))
    config = _read_module(checkpoint, folders["Pooling"], "says how to pool")
    modes = config.get("pooling_mode", [mode for mode, key in _MODES.items() if config.flag(key, False)] or "mean")
    modes = modes if isinstance(modes, list) else [modes]
    if not modes or any(mode not in list(_MODES) for mode in modes):
        raise config.bad("pooling_mode", f"one or more of {', '.join(_MODES)}")
    dense = _read_dense(checkpoint, folders["Dense"]) if "Dense" in folders else None
    return Recipe("embed", tuple(modes), config.flag("include_prompt", True), "Normalize" in folders, dense)


def _read_dense(checkpoint: Checkpoint, folder: str) -> Dense:
    config = _read_module(checkpoint, folder, "describes its Dense module")
    config.refuse("use_residual", "a residual in a Dense module")
    for key in ("module_input_name", "module_output_name"):
        config.refuse(key, "a Dense module on anything but the pooled vector", unless="sentence_embedding")
    activation = config.text("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise config.unsupported("activation_function", "activations of a Dense module other than Tanh and Identity")
    filename = f"{folder}/model.safetensors"
    return Dense(filename, config.count("out_features"), config.flag("bias", True), activation == "Tanh")


def _read_module(checkpoint: Checkpoint, folder: str, purpose: str) -> Config:
    filename = f"{folder}/config.json"
    need_file(checkpoint, filename, purpose)
    return _read(checkpoint, filename)


def need_file(checkpoint: Checkpoint, filename: str, purpose: str) -> None:
    """Downloads a module's file if it is not here."""
    if stays_inside(filename):
        checkpoint.need_files(filename)
    if not stays_inside(filename) or not os.path.isfile(checkpoint.folder / filename):  # noqa: PTH113 (it never raises)
        raise CheckpointError(f"{checkpoint.name} lacks {filename!r:.80}, which {purpose}. Download it again.")


def _read_scoring(config: Config, model: Config) -> Recipe:
    """Each release of sentence-transformers has had another place for the activation."""
    places = (
        (model, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    owner, key = next(((owner, key) for owner, key in places if owner.get(key)), places[0])
    activation = owner.text(key, "Sigmoid").rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise owner.unsupported(key, "activations of a score other than Sigmoid and Identity")
    return Recipe("rerank", ("cls",), has_sigmoid=activation == "Sigmoid")
