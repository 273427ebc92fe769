import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from outrider.models import open_checkpoint
from tests.support import TINY


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """Writes a checkpoint from {filename: bytes, text or JSON}; it is a Llama unless config.json is given."""

    def make(files):
        folder = tmp_path_factory.mktemp("checkpoint")
        for name, content in ({"config.json": {"model_type": "llama"}} | files).items():
            text = content if isinstance(content, str | bytes) else json.dumps(content)
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_checkpoint(folder)

    return make


@pytest.fixture(scope="session")
def qwen():
    return open_checkpoint(TINY)


@pytest.fixture(scope="session")
def smollm():
    return open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def byte_level_json(qwen):
    return qwen.read_text("tokenizer.json")


@pytest.fixture(scope="session")
def sentencepiece_json():
    """A tokenizer.json laid out as Llama 2's: a space is ▁, and what the vocabulary lacks is spelled in bytes."""
    merges = [("▁", "▁"), ("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
    specials = ["<unk>", "<s>", "</s>"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abtheé\ufffd", *map("".join, merges)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.add_special_tokens(specials)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_tokens(["<extra>"])  # matched after normalisation
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend.to_str()
