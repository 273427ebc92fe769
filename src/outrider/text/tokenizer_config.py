"""What a checkpoint says about its tokenizer outside tokenizer.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tokenizers import AddedToken

from outrider.checkpoints import Checkpoint
from outrider.errors import CheckpointError
from outrider.text.tokenizer_classes import TokenizerClass, default_tokens, find_class

# The order in which they get ids, if the vocabulary lacks them.
_STANDARD_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerConfig:
    """A tokenizer's settings and special tokens, from tokenizer_config.json and the older files beside it."""

    settings: Mapping[str, Any]  # tokenizer_config.json as it stands
    kind: TokenizerClass | None
    added_tokens: tuple[AddedToken, ...]  # in the order of their ids
    named_tokens: Mapping[str, AddedToken]  # by role, such as "eos_token"
    extra_tokens: tuple[AddedToken, ...]  # special, with no role

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Self:
        settings = checkpoint.read_json("tokenizer_config.json") or {}
        kind = find_class(checkpoint, settings)
        fields: dict[str, Any] = {**dict.fromkeys(_STANDARD_ROLES), **default_tokens(kind), **settings}
        if "added_tokens_decoder" not in settings:  # the older layout, spread over three files
            fields |= checkpoint.read_json("special_tokens_map.json") or {}
            older = checkpoint.read_json("added_tokens.json") or {}
            fields["added_tokens_decoder"] = {str(token_id): text for text, token_id in older.items()}

        extra = fields.get("extra_special_tokens") or fields.get("additional_special_tokens") or []
        if isinstance(extra, dict):
            fields, extra = fields | extra, []
        roles = {role: value for role, value in fields.items() if role.endswith("_token")}
        try:
            by_id = sorted((fields["added_tokens_decoder"] or {}).items(), key=lambda item: int(item[0]))
            return cls(
                settings,
                kind,
                added_tokens=tuple(_token(value, special=False) for _, value in by_id),
                named_tokens={role: _token(v, special=True) for role, v in roles.items() if isinstance(v, str | dict)},
                extra_tokens=tuple(_token(value, special=True) for value in extra),
            )
        except (AttributeError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The added or special tokens in the tokenizer config of {checkpoint.name} are damaged: {error}."
            ) from None


def _token(value: object, *, special: bool) -> AddedToken:
    match value:
        case str():
            return AddedToken(value, special=special)
        case {"content": str(content), **rest}:
            flags: dict[str, Any] = {flag: bool(rest[flag]) for flag in _FLAGS if flag in rest}
            flags["special"] = special or flags.get("special", False)
            return AddedToken(content, **flags)
    raise ValueError(f"{value!r} is not a token")
