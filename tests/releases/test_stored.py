"""What every release stored still gives exact hits, the same drafts, and a run that resumes."""

import importlib
import shutil

import pytest

from tests.releases import RECORDS, RELEASES, read_record
from tests.releases.stored import SCENARIOS, generate, load, resume
from tests.support.systems import needs_recorded_bits

STORED = [(release, name) for release in RELEASES for name in read_record(release, "stored/expected")["scenarios"]]


@pytest.fixture(autouse=True)
def _portable(monkeypatch):
    monkeypatch.setenv("OUTRIDER_ISA", "portable")


@needs_recorded_bits
@pytest.mark.kernels
@pytest.mark.parametrize("source", ["folder", "blob"])
@pytest.mark.parametrize(("release", "name"), STORED)
def test_stored_state_gives_hits_and_drafts(release, name, source, release_models, tmp_path, caplog):
    scenario, files = SCENARIOS[name], RECORDS / release / "stored"
    options = {"cache_dir": shutil.copytree(files / name / "cache", tmp_path / "cache")} if source == "folder" else {}
    with load(scenario, release_models, files, **options) as llm:
        if source == "blob":
            llm.import_prefix((files / name / "prefix.blob").read_bytes(), cache_salt=scenario.cache_salt)
        observed = generate(llm, scenario)
    assert observed == read_record(release, "stored/expected")["scenarios"][name]
    assert observed["cached_tokens"] > 32  # a whole block, and part of the next
    assert any(observed["accepted_by_depth"]) == (scenario.options["speculate"] == "mtp")
    assert not caplog.records

    with load(scenario, release_models, files, prefix_cache=False) as llm:
        assert generate(llm, scenario) == observed | {"cached_tokens": 0}


@pytest.mark.parametrize("release", RELEASES)
def test_an_unfinished_run_resumes(release, release_models, tmp_path):
    importlib.import_module("torch")  # the command needs it, and without_torch.py sees only this process's imports
    observed = resume(release_models, RECORDS / release / "stored", tmp_path)
    assert observed == read_record(release, "stored/expected")["run"]
