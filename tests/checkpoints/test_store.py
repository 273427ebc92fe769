import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from outrider.checkpoints.safetensors_store import SafetensorsStore
from outrider.errors import CheckpointError

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def write_raw(folder, header, data_bytes=64):
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(data_bytes))


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_rows_equal_torchs_conversion(tmp_path, dtype):
    tensor = torch.randn(70, 3, 1001, generator=torch.Generator().manual_seed(0)).to(dtype)  # several chunks
    save_file({"w": tensor}, tmp_path / "model.safetensors")
    expected = tensor.float().numpy()

    @settings(derandomize=True, deadline=None, max_examples=30)
    @given(st.lists(st.integers(0, 70), min_size=2, max_size=2).map(sorted))
    def check(ends):
        rows = store.read("w", range(*ends))
        assert rows.dtype == np.float32
        assert rows.flags.c_contiguous
        assert rows.flags.writeable
        assert np.array_equal(rows, expected[slice(*ends)])

    with SafetensorsStore(tmp_path) as store, ThreadPoolExecutor(4) as pool:
        check()
        assert all(np.array_equal(whole, expected) for whole in pool.map(store.read, ["w"] * 8))


def test_every_bf16_pattern_widens_exactly(tmp_path):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    save_file({"w": torch.from_numpy(patterns).view(torch.bfloat16)}, tmp_path / "model.safetensors")
    with SafetensorsStore(tmp_path) as store:
        assert np.array_equal(store.read("w").view(np.uint32), patterns.astype(np.uint32) * 65536)


def test_shards_scalars_and_empty_tensors(tmp_path):
    save_file({"scalar": torch.tensor(2.5).bfloat16()}, tmp_path / "a.safetensors")
    save_file({"empty": torch.zeros(0, 3), "ones": torch.ones(2)}, tmp_path / "b.safetensors")
    write_index(tmp_path, {"scalar": "a.safetensors", "empty": "b.safetensors", "ones": "b.safetensors"})
    with SafetensorsStore(tmp_path) as store:
        assert set(store.names) == {"scalar", "empty", "ones"}
        assert "ones" in store
        assert "twos" not in store
        assert store.read("scalar").tolist() == 2.5
        assert store.read("empty").shape == (0, 3)
    with pytest.raises(ValueError, match="closed"):
        store.read("ones")


def test_check_names_the_fault(tmp_path):
    save_file({"w": torch.ones(2, 3), "ids": torch.arange(4)}, tmp_path / "model.safetensors")
    with SafetensorsStore(tmp_path) as store:
        store.check("w", (2, 3))
        with pytest.raises(CheckpointError, match=r"'w'.*\[2, 3\].*\[3, 2\]"):
            store.check("w", (3, 2))
        with pytest.raises(CheckpointError, match="'v' is missing"):
            store.check("v", (2, 3))
        with pytest.raises(CheckpointError, match=r"'ids'.*dtype I64"):
            store.check("ids", (4,))
        for rows in (range(3), range(-1, 1), range(0, 2, 2)):
            with pytest.raises(ValueError, match="Cannot read range"):
                store.read("w", rows)


def test_truncation_names_the_file_and_the_first_lost_tensor(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({name: torch.ones(100) for name in "abc"}, path)
    with SafetensorsStore(tmp_path) as store:
        os.truncate(path, path.stat().st_size - 500)
        with pytest.raises(CheckpointError, match="truncated while tensor 'b'"):
            store.read("b")
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated: tensor 'b'"):
        SafetensorsStore(tmp_path)


@pytest.mark.parametrize(
    ("header", "fault"),
    [
        ([], "not a JSON object"),
        ({"w": 3}, "'w' needs a dtype"),
        ({"w": entry(shape=[-2])}, "impossible shape"),
        ({"w": entry(shape=[2.0])}, "impossible shape"),
        ({"w": entry(offsets=[8, 0])}, "impossible offsets"),
        ({"w": entry(offsets=[-8, 0])}, "impossible offsets"),
        ({"w": entry(offsets=[0, 12])}, "12 bytes, which does not fit"),
        ({"v": entry(), "w": entry(offsets=[4, 12])}, "'v' and 'w' overlap"),
    ],
)
def test_damaged_headers(tmp_path, header, fault):
    write_raw(tmp_path, header)
    with pytest.raises(CheckpointError, match=fault):
        SafetensorsStore(tmp_path)


@pytest.mark.parametrize(
    ("filename", "content", "fault"),
    [
        ("model.safetensors", b"", "truncated"),
        ("model.safetensors", b"\xff" * 64, "claims a header of"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors.index.json", b"{}", "no weight_map"),
        ("model.safetensors.index.json", b'{"weight_map": {"w": "a.safetensors"}}', r"a\.safetensors is missing"),
        ("model-00001-of-00002.safetensors", b"", r"nor model\.safetensors\.index\.json"),
        ("pytorch_model.bin", b"", r"only pickled PyTorch weights \(\.bin"),
        ("README.md", b"", "has no weights"),
    ],
)
def test_folders_without_usable_weights(tmp_path, filename, content, fault):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(CheckpointError, match=fault):
        SafetensorsStore(tmp_path)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{parent}/outside", "..\\outside", "", "a\0", 7])
def test_an_index_cannot_leave_its_folder(tmp_path, name):
    save_file({"w": torch.ones(1)}, tmp_path / "outside")
    (folder := tmp_path / "model").mkdir()
    write_index(folder, {"w": name.format(parent=tmp_path) if isinstance(name, str) else name})
    with pytest.raises(CheckpointError, match="not a file inside the folder"):
        SafetensorsStore(folder)


def test_a_tensor_in_two_shards_is_refused(tmp_path):
    for name in "ab":
        save_file({"w": torch.ones(1)}, tmp_path / name)
    write_index(tmp_path, {"w": "a", "v": "b"})
    with pytest.raises(CheckpointError, match="'w' is stored twice"):
        SafetensorsStore(tmp_path)


def test_an_unknown_dtype_harms_only_its_own_tensor(tmp_path):
    write_raw(tmp_path, {"w": entry(), "packed": entry([6], [8, 11], "F4")})
    with SafetensorsStore(tmp_path) as store:
        assert store.read("w").tolist() == [0, 0]
        with pytest.raises(CheckpointError, match="dtype F4"):
            store.read("packed")


def test_random_damage_is_read_or_explained(tmp_path):
    clean = save({"a": torch.ones(2, 3), "b": torch.ones(4).bfloat16()})

    @settings(derandomize=True, deadline=None, max_examples=300)
    @given(st.integers(0, len(clean) - 1), st.sampled_from(b'019-.e"[]{},\0\xff'))
    def check(index, byte):
        (tmp_path / "model.safetensors").write_bytes(clean[:index] + bytes([byte]) + clean[index + 1 :])
        try:
            with SafetensorsStore(tmp_path) as store:
                outcome = sorted(store.read(name).size for name in store.names)
        except CheckpointError as error:
            outcome = str(error)
        assert outcome == [4, 6] or "model.safetensors" in outcome

    check()
