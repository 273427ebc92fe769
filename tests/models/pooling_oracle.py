"""Stores the GGUF files that llama.cpp's converter makes of small random embedders and rerankers, and its results.

pip install sentencepiece
python -m tests.models.pooling_oracle PATH/TO/llama.cpp   # its source; llama-server must be on the PATH
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import numpy as np
from tokenizers import BertWordPieceTokenizer

from tests.support.pooling_models import write_cross_encoder, write_embedder, write_json, write_judge

ORACLE = Path(__file__).parents[1] / "fixtures/pooling"
QUERY = "May I copy it?"
TEXTS = ["The Program is free software.", "  NAÏVE café,\tﬁle  東京 🙂 ", "a [SEP] b", "uncopyrightable x " * 5]
_PROSE = Path(__file__).with_name("gpl-3.txt")
_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
_NOMIC = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_base": 1000}
_NOMIC |= dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False)
_NOMIC |= {"rotary_emb_interleaved": False, "rotary_emb_scale_base": None}


def with_word_pieces(folder):
    tokenizer = BertWordPieceTokenizer()
    tokenizer.train([str(_PROSE)], vocab_size=270, show_progress=False)
    tokenizer = BertWordPieceTokenizer(tokenizer.get_vocab())
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "sep", "unk", "pad", "mask")}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **names})
    return folder


def with_unigram(folder):
    import sentencepiece

    (rules := folder / "rules.tsv").write_text("FB01\t66 69\n9\t20\nCF\t49\n")  # NFKC's would take 237 KB
    how = {"vocab_size": 268, "normalization_rule_tsv": rules, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=_PROSE, model_prefix=folder / "sentencepiece.bpe", **how)
    return folder


def checkpoints(work):
    """Each with the type of its file."""
    first, last, mean = ({"pooling_mode": mode} for mode in ("cls", "lasttoken", "mean"))
    yield with_word_pieces(write_embedder(work / "bert", pooling=mean, config=_SIZES)), "f16"
    yield with_word_pieces(write_embedder(work / "bert-q8_0", pooling=first, config=_SIZES)), "q8_0"
    nomic = write_embedder(work / "nomic", "nomic_bert", pooling=mean, config=_SIZES | _NOMIC)
    yield with_word_pieces(nomic), "f16"
    yield with_unigram(write_embedder(work / "xlm-roberta", "xlm-roberta", pooling=first, config=_SIZES)), "f16"
    yield with_unigram(write_cross_encoder(work / "xlm-roberta-reranker", "xlm-roberta", **_SIZES)), "f16"
    sizes = _SIZES | {"num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 2, "max_position_embeddings": 1024}
    yield write_embedder(work / "qwen3", "qwen3", pooling=last, config=sizes), "f16"
    judge = write_judge(work / "qwen3-reranker", tie_word_embeddings=False, **sizes)
    tokenizer = json.loads((judge / "tokenizer.json").read_text())
    write_json(judge / "tokenizer.json", tokenizer | {"post_processor": None})  # as published, it adds no end token
    yield judge, "f16"


def results(file, socket):
    """Of llama.cpp's server."""
    is_reranker = "reranker" in file.name
    command = ["llama-server", "-m", file, "--host", socket, "-t", "1", "--rerank" if is_reranker else "--embeddings"]
    client = httpx2.Client(
        base_url="http://localhost", timeout=120, transport=httpx2.HTTPTransport(uds=str(socket), retries=5)
    )
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, client:
        try:
            while client.get("/health").is_error:
                time.sleep(0.1)
            ids = [client.post("/tokenize", json={"content": t, "add_special": True}).json()["tokens"] for t in TEXTS]
            if is_reranker:
                ranked = client.post("/v1/rerank", json={"query": QUERY, "documents": TEXTS}).json()["results"]
                values = [each["relevance_score"] for each in sorted(ranked, key=lambda each: each["index"])]
            else:
                values = [
                    each["embedding"] for each in client.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
                ]
        finally:
            server.terminate()
    return {"values": np.round(values, 6).tolist(), "token_ids": ids}


def main(source, work):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion.base
    import convert_hf_to_gguf

    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"  # it knows only published vocabularies
    ORACLE.mkdir(exist_ok=True)
    expected = {}
    for folder, kind in checkpoints(work):
        file = ORACLE / f"{folder.name}.gguf"
        sys.argv[1:] = [str(folder), "--outfile", str(file), "--outtype", kind]
        convert_hf_to_gguf.main()
        expected[folder.name] = results(file, folder / "server.sock")
    (ORACLE / "llama-cpp.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
