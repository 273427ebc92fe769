"""The tiny model, with the fill-in-the-middle tokens of one family or another."""

import shutil

import tokenizers

from tests.support import TINY

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]


def write_coder(folder, tags=QWEN):
    """Its embedding has spare rows for them. As in Qwen's files, they are not marked as special."""
    folder.mkdir(exist_ok=True)
    for file in TINY.iterdir():
        shutil.copyfile(file, folder / file.name)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(tags)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
