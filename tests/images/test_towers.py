"""The towers and their processors give what transformers and llama.cpp give, from every kind of file."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.loading import ModelFiles
from outrider.media import Image, read_image
from tests.images.cases import (
    CHAT,
    CONFIGS,
    MMPROJ,
    MMPROJ_TOKENS,
    ONE_EACH,
    ORACLE,
    PICTURES,
    ROW_STEP,
    SIZES,
    embeddings_of,
    logits_of,
)
from tests.support.pictures import noise
from tests.support.stepping import open_service

F32 = {"weights": "f32", "kv_cache_dtype": "f32", "speculate": "off"}


def assert_matches_transformers(service, case):
    expected = np.load(ORACLE / "transformers.npz")[f"{case}.logits"]
    np.testing.assert_allclose(logits_of(service, CHAT)[1][::ROW_STEP], expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("case", CONFIGS)
def test_two_images_of_unlike_shapes_in_one_chat(seeing, case):
    with open_service(seeing(case), **F32, prefill_chunk=48) as service:
        assert_matches_transformers(service, case)


@pytest.mark.parametrize("case", ONE_EACH)
def test_the_torch_backend(seeing, case):
    pytest.importorskip("torch")
    with open_service(seeing(case), **F32, backend="torch") as service:
        assert_matches_transformers(service, case)


@pytest.mark.parametrize("case", ONE_EACH)
def test_images_get_the_sizes_of_transformers_processor(seeing, case):
    processor = ModelFiles(seeing(case)).find_tower(None).tower.processor
    for size, expected in zip(SIZES, np.load(ORACLE / "transformers.npz")[f"{case}.sizes"].tolist(), strict=True):
        tiles = processor.tiles(read_image("It", noise(*size)))
        assert [len(tiles), tiles[0].height // 4, tiles[0].width // 4] == expected, size


@pytest.mark.parametrize("case", ONE_EACH)
def test_no_shape_exceeds_the_limit(seeing, case):
    own = ModelFiles(seeing(case)).find_tower(None).tower.processor

    @settings(max_examples=150)
    @given(st.integers(1, 30_000), st.integers(1, 30_000) | st.integers(1, 9), st.booleans(), st.integers(16, 300))
    def check(long, short, is_upright, limit):
        processor = own.limited(limit)
        image = Image("It", "PNG", *(long, short)[:: -1 if is_upright else 1], b"", None, b"")
        tokens = [grid.tokens for grid in processor.grids(image)]
        assert 0 < min(tokens) <= max(tokens) <= processor.max_tile_tokens
        assert processor.expand(image).count(processor.token) == sum(tokens) <= processor.max_tokens <= limit

    check()


@pytest.mark.parametrize("case", MMPROJ)
def test_an_mmproj_file_matches_llama_cpp(seeing, case):
    limit = None if case == "smolvlm" else MMPROJ_TOKENS
    with open_service(seeing(case), **F32, vision=ORACLE / f"mmproj-{case}.gguf", max_image_tokens=limit) as service:
        for index, picture in enumerate(MMPROJ[case]):
            expected = np.load(ORACLE / "llama-cpp.npz")[f"{case}.{index}"].astype(np.float32)
            # llama.cpp rounds the inputs of its products and of GELU to 16 bits.
            np.testing.assert_allclose(embeddings_of(service, picture), expected, rtol=0, atol=0.01 * expected.std())


@pytest.mark.parametrize("case", ["smolvlm", "qwen35"])
def test_an_mmproj_file_is_the_same_tower(seeing, case):
    found = []
    for vision in (ORACLE / f"mmproj-{case}.gguf", None):
        with open_service(seeing(case), **F32, vision=vision, max_image_tokens=80) as service:
            found.append(embeddings_of(service, MMPROJ[case][1]))
    assert np.array_equal(*found)


@pytest.mark.parametrize("case", ["gemma4-small", "gemma4-large", "gemma4-unified"])
def test_gemmas_mmproj_file_matches_transformers(seeing, case):
    with open_service(seeing(case), **F32, vision=ORACLE / f"mmproj-{case}.gguf", max_image_tokens=70) as service:
        assert_matches_transformers(service, case)


@pytest.mark.parametrize("case", ["qwen35", "gemma4-small", "gemma4-large"])
def test_ollamas_single_file(seeing, tmp_path, case):
    file = shutil.copy(ORACLE / f"ollama-{case}.gguf", tmp_path / "sha256-0")
    limit = 70 if "gemma" in case else 64
    with open_service(file, **F32, max_image_tokens=limit) as service, open_service(seeing(case)) as own:
        if "gemma" in case:  # the file's tokenizer is of Gemma's kind, and the case's pieces are not
            service.prompts = own.prompts
        assert_matches_transformers(service, case)


@pytest.mark.parametrize("case", ONE_EACH)
def test_universal_embeddings_are_the_same_on_every_kernel_set(seeing, case, monkeypatch):
    from outrider.backends.native._native import usable_isas

    found = set()
    for threads, isa in enumerate(usable_isas(), 1):
        monkeypatch.setenv("OUTRIDER_ISA", isa)
        with open_service(seeing(case), arithmetic="universal", threads=threads) as service:
            found.add(logits_of(service, CHAT)[1].tobytes() + embeddings_of(service, PICTURES[0]).tobytes())
    assert len(found) == 1
