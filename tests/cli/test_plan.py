from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from outrider.sizes import format_size


def test_json_is_the_plan_and_needs_no_weights(cli, weightless):
    expected = plan_memory(ModelFiles(weightless), EngineOptions(memory="64MiB", weights="q4"))
    [found] = cli("plan", weightless, "--json", "--memory", "64MiB", "--weights", "q4").objects
    assert [(item["name"], item["bytes"]) for item in found["items"]] == [(i.name, i.bytes) for i in expected.items]
    assert (found["total_bytes"], found["budget_bytes"]) == (expected.total_bytes, 64 << 20)


def test_the_capacity_in_json_is_that_of_the_options(cli, weightless):
    capacity = {"max_context": 64, "max_seqs": 3, "kv_tokens": 96, "prefill_chunk": 20}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in capacity.items()]
    assert cli("plan", weightless, "--json", *flags).objects[0]["capacity"] == capacity


def test_the_table_has_every_item_the_budget_and_the_capacity(cli, weightless, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    model = weightless.rename(weightless.with_name("[bold]:smile:"))
    expected = plan_memory(ModelFiles(model), EngineOptions(memory="1GiB", max_context=2000, max_seqs=3))
    status, out, _ = cli("plan", model, "--memory", "1GiB", "--max-context", "2000", "--max-seqs", "3")
    text = " ".join(out.split())
    assert status == 0
    assert text.startswith(str(model))
    for item in expected.items:
        assert f"{item.name} {format_size(item.bytes)}" in text
    for line in (f"total {format_size(expected.total_bytes)}", "budget 1.0 GiB", "--max-context 2,000", "--max-seqs 3"):
        assert line in text
