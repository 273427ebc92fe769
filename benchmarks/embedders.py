"""Each engine of the embedding benchmark, in every setting that might be its fastest. The model is MiniLM."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks.servers import Server, serve
from outrider import LLM

MODEL, ONNX_MODEL, CONTEXT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2", 256
_BATCH_SIZES = (1, 8, 32)

Embed = Callable[[list[str]], np.ndarray]  # from texts to unit vectors, tokenizing included
Settings = Iterator[tuple[str, Embed]]


def outrider(threads: int, stack: ExitStack) -> Settings:
    yield "q8", stack.enter_context(LLM(MODEL, threads=threads, progress=False)).embed


def sentence_transformers(threads: int) -> Settings:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        if dtype is torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
            model = SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": dtype})
            for size in _BATCH_SIZES:
                yield f"{name}, batches of {size}", partial(model.encode, batch_size=size, show_progress_bar=False)


def onnx_runtime(threads: int, folder: Path) -> Settings:
    """The published export, with ONNX Runtime's own fusions of attention, and that with its int8 weights."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    files = {"f32": Path(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"))}
    files |= {name: folder / f"minilm-{name}.onnx" for name in ("fused-f32", "fused-int8")}
    if not files["fused-int8"].exists():
        optimize_model(str(files["f32"]), "bert", opt_level=0).save_model_to_file(str(files["fused-f32"]))
        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        how = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul", "Attention"]}
        quantize_dynamic(files["fused-f32"], files["fused-int8"], extra_options=extra, **how)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for name, path in files.items():
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for size in _BATCH_SIZES:
            yield f"{name}, batches of {size}", partial(_run_onnx, partial(session.run, None), load_tokenizer(), size)


def llama_cpp(threads: int, folder: Path, peer_bin: Path, stack: ExitStack) -> Settings:
    for kind in (gguf.GGMLQuantizationType.F16, gguf.GGMLQuantizationType.Q8_0):
        if not (path := folder / f"minilm-{kind.name}.gguf").exists():
            _write_gguf(path, kind)
        for flash, rows in (("on", 256), ("off", 256), ("on", 1024)):
            command = [peer_bin / "llama-server", "-m", path, "--embeddings", "-t", threads, "-fa", flash, "-cram", 0]
            server = stack.enter_context(serve([*command, "-b", rows, "-ub", rows, "-np", 32, "-c", 32 * CONTEXT]))
            yield f"{kind.name}, fa {flash}, {rows} rows", partial(_ask, server)


def load_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _run_onnx(run: Callable[..., list[np.ndarray]], tokenizer: Tokenizer, size: int, texts: list[str]) -> np.ndarray:
    """Texts of like lengths share a batch, so that little of it is padding."""
    items = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order, vectors = np.argsort([-len(ids) for ids in items]), []
    for first in range(0, len(items), size):
        batch = [items[index] for index in order[first : first + size]]
        ids = np.array([own + [0] * (len(batch[0]) - len(own)) for own in batch])
        mask = np.arange(ids.shape[1]) < np.array([len(own) for own in batch])[:, None]
        [rows] = run({"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)})
        vectors += [own[: len(tokens)].sum(0) for own, tokens in zip(rows, batch, strict=True)]
    sums = np.array(vectors)[np.argsort(order)]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def _ask(server: Server, texts: list[str]) -> np.ndarray:
    return np.array([item["embedding"] for item in server.ask("/v1/embeddings", {"input": texts})["data"]])


def _write_gguf(path: Path, kind: gguf.GGMLQuantizationType) -> None:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    vocabulary = load_tokenizer().get_vocab()
    writer = gguf.GGUFWriter(partial_path := path.with_suffix(".partial"), "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    # llama.cpp marks the pieces that begin a word, where WordPiece marks the others.
    pieces = sorted(vocabulary, key=vocabulary.get)
    writer.add_token_list([p if p[0] + p[-1] == "[]" else p[2:] if p.startswith("##") else "▁" + p for p in pieces])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, values in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        if name.startswith("pooler.") or name.endswith("position_ids"):
            continue
        is_matrix = values.ndim == 2 and not name.startswith(("embeddings.position", "embeddings.token_type"))
        own_kind = kind if is_matrix else gguf.GGMLQuantizationType.F32
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), gguf.quantize(values, own_kind), raw_dtype=own_kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial_path.rename(path)
