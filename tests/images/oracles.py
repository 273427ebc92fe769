"""Stores what other programs make of the checkpoints in `cases.py`.

python -m tests.images.oracles transformers
python -m tests.images.oracles mmproj PATH/TO/convert_hf_to_gguf.py
python -m tests.images.oracles llama.cpp PATH/TO/libmtmd.so
python -m tests.images.oracles ollama PATH/TO/ollama

The converter needs the gguf package of its own checkout.
The last starts that Ollama's server, so run it in a network namespace that has only loopback.
"""

import ctypes
import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from outrider.loading import ModelFiles
from outrider.text import Conversation
from tests.checkpoints import ollama_oracle
from tests.checkpoints.ollama_cases import blob_of
from tests.images import cases
from tests.support.pictures import noise


def store_transformers(work):
    import torch
    import transformers

    outputs = {}
    for case, config in cases.CONFIGS.items():
        folder, kind = cases.write_checkpoint(work / case, case), config["model_type"]
        name = {"ide": "Idefics3", "gem": "Gemma4", "qwe": "Qwen2VL"}[kind[:3]]
        processor = getattr(transformers, f"{name}ImageProcessorPil")(**cases.PROCESSORS[kind])
        model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"], report
        assert not report["unexpected_keys"], report
        files = ModelFiles(folder)
        files.use_images(files.find_tower(None).tower.processor)
        ids = torch.tensor([files.prompts.build(Conversation(cases.CHAT)).token_ids])
        inputs = processor([cases.PICTURES] if kind == "idefics3" else cases.PICTURES, return_tensors="pt")
        inputs.pop("num_soft_tokens_per_image", None)
        if kind != "idefics3":
            inputs["mm_token_type_ids"] = (ids == config["image_token_id"]).int()
        if kind == "gemma4_unified":  # its forward pass alone would let an image see ahead in every layer
            embeddings, types = torch.zeros(*ids.shape, cases.WIDTH), inputs["mm_token_type_ids"]
            inputs["attention_mask"] = model.create_masks_for_generate(
                model.config, embeddings, None, None, None, mm_token_type_ids=types
            )
        with torch.inference_mode():
            outputs[f"{case}.logits"] = model(input_ids=ids, **inputs).logits[0, :: cases.ROW_STEP].numpy()
        if case in cases.ONE_EACH:
            outputs[f"{case}.sizes"] = np.array([_tiles_and_patches(processor, kind, size) for size in cases.SIZES])
    np.savez_compressed(cases.ORACLE / "transformers.npz", **outputs)


def _tiles_and_patches(processor, kind, size):
    """An image's tiles, and the rows and columns of patches in each."""
    inputs = processor([noise(*size)], return_tensors="np")
    if kind == "idefics3":
        return inputs["pixel_values"].shape[1], 8, 8
    return (1, *inputs["image_position_ids"][0].max(0)[::-1] + 1) if kind == "gemma4" else inputs["image_grid_thw"][0]


def store_mmproj(work, converter):
    sys.path.insert(0, str(Path(converter).parent))
    for case in cases.MMPROJ:
        folder, file = cases.write_checkpoint(work / case, case), cases.ORACLE / f"mmproj-{case}.gguf"
        if case == "gemma4-unified":  # llama.cpp expects an embedder for sound too
            sound = {"audio_config": {"audio_embed_dim": 8}}
            (folder / "config.json").write_text(json.dumps(cases.CONFIGS[case] | sound))
            weights = {"model.embed_audio.embedding_projection.weight": np.ones((cases.WIDTH, 8), np.float32)}
            save_file(load_file(folder / "model.safetensors") | weights, folder / "model.safetensors")
        kind = "f32" if case == "gemma4-large" else "f16"
        sys.argv = [converter, str(folder), "--mmproj", f"--outtype={kind}", f"--outfile={file}", "--model-name=Random"]
        runpy.run_path(converter, run_name="__main__")


def store_llama_cpp(work, library):
    text = cases.write_llama_gguf(work)
    outputs = {}
    for case, pictures in cases.MMPROJ.items():
        file, limit = cases.ORACLE / f"mmproj-{case}.gguf", -1 if case == "smolvlm" else cases.MMPROJ_TOKENS
        for index, picture in enumerate(pictures):
            outputs[f"{case}.{index}"] = _Mtmd(library).encode(text, file, picture, limit).astype(np.float16)
    np.savez_compressed(cases.ORACLE / "llama-cpp.npz", **outputs)


class _Mtmd:
    """llama.cpp's library for images, as the copy in llama-cpp-python 0.3.38 declares it."""

    class Params(ctypes.Structure):
        _fields_ = (
            ("use_gpu", ctypes.c_bool),
            ("device", ctypes.c_void_p),
            ("print_timings", ctypes.c_bool),
            ("n_threads", ctypes.c_int),
            *[(name, ctypes.c_char_p) for name in ("image_marker", "media_marker")],
            ("flash_attn_type", ctypes.c_int),
            ("warmup", ctypes.c_bool),
            *[(name, ctypes.c_int) for name in ("image_min_tokens", "image_max_tokens")],
            *[(name, ctypes.c_void_p) for name in ("cb_eval", "cb_eval_user_data")],
            ("batch_max_tokens", ctypes.c_int32),
            *[(name, ctypes.c_void_p) for name in ("progress_callback", "progress_callback_user_data")],
        )

    class Text(ctypes.Structure):
        _fields_ = (
            ("text", ctypes.c_char_p),
            ("text_len", ctypes.c_size_t),
            *[(name, ctypes.c_bool) for name in ("add_special", "parse_special")],
        )

    class ModelParams(ctypes.Structure):
        _fields_ = (("unread", ctypes.c_char * 256),)

    def __init__(self, library):
        self._library = ctypes.CDLL(library)

    def call(self, name, *arguments, gives=ctypes.c_void_p):
        function = getattr(self._library, name)
        function.restype = gives
        result = function(*arguments)
        return ctypes.c_void_p(result) if gives is ctypes.c_void_p else result

    def encode(self, text_model, mmproj, picture, max_tokens):
        """The picture's embeddings."""
        self.call("llama_backend_init")
        defaults = self.call("llama_model_default_params", gives=self.ModelParams)
        model = self.call("llama_model_load_from_file", bytes(text_model), defaults)
        params = self.call("mtmd_context_params_default", gives=self.Params)
        params.n_threads, params.media_marker, params.flash_attn_type, params.warmup = 1, b"<media>", 0, False
        params.image_min_tokens, params.image_max_tokens = min(max_tokens, 1), max_tokens
        context = self.call("mtmd_init_from_file", bytes(mmproj), model, params)
        assert context, f"llama.cpp cannot load {mmproj}"
        bitmap, chunks = (
            self.call("mtmd_bitmap_init", *picture.size, picture.tobytes()),
            self.call("mtmd_input_chunks_init"),
        )
        text = ctypes.byref(self.Text(b"<media>", 7, False, True))
        assert not self.call("mtmd_tokenize", context, chunks, text, ctypes.byref(bitmap), 1, gives=ctypes.c_int)
        parts = []
        for index in range(self.call("mtmd_input_chunks_size", chunks, gives=ctypes.c_size_t)):
            chunk = self.call("mtmd_input_chunks_get", chunks, index)
            if self.call("mtmd_input_chunk_get_type", chunk, gives=ctypes.c_int):
                assert not self.call("mtmd_encode_chunk", context, chunk, gives=ctypes.c_int)
                shape = self.call("mtmd_input_chunk_get_n_tokens", chunk, gives=ctypes.c_size_t), cases.WIDTH
                values = self.call("mtmd_get_output_embd", context, gives=ctypes.POINTER(ctypes.c_float))
                parts.append(np.ctypeslib.as_array(values, shape).copy())
        return np.concatenate(parts)


def store_ollama(work, ollama):
    with ollama_oracle.serving(ollama, work) as environment:
        for case in ("qwen35", "gemma4-small", "gemma4-large"):
            folder = cases.write_checkpoint(work / case, case)
            (folder / "Modelfile").write_text("FROM .\n")
            subprocess.run([ollama, "create", case], cwd=folder, env=environment, check=True)
            shutil.copyfile(blob_of(f"{case}:latest", work / "store"), cases.ORACLE / f"ollama-{case}.gguf")


if __name__ == "__main__":
    oracles = {
        "transformers": store_transformers,
        "mmproj": store_mmproj,
        "llama.cpp": store_llama_cpp,
        "ollama": store_ollama,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in oracles:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        oracles[sys.argv[1]](Path(folder), *sys.argv[2:])
