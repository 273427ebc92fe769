import json
from types import SimpleNamespace

import pytest
import torch

from outrider import LLM, OutriderError, host
from outrider.cli.train_prompts import encode_prompts, read_prompt_lines
from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from outrider.training import run, trainer, writer
from outrider.training.acceptance import DEPTH, Acceptance
from outrider.training.writer import plain_sampling
from tests.support import TINY
from tests.support.chats import chat_prompt
from tests.support.heads import write_head

BRIEF = ("--minutes", "0.01", "--threads", "1")


def config_of(folder):
    return json.loads((folder / "head.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def work_clock(monkeypatch):
    """Its time passes with tokens written and steps taken, so that a run does the same work on any machine."""
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)

    def charge(owner, name, seconds):
        def charged(*args, **kwargs):
            clock.seconds += seconds(*args)
            return original(*args, **kwargs)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, charged)

    charge(run.Corpus, "add", lambda corpus, tokens, *_: len(tokens) / 2000)
    charge(run.Trainer, "step", lambda *_: 0.125)
    monkeypatch.setattr(run, "time", clock)


@pytest.mark.usefixtures("work_clock")
def test_a_new_head_learns_and_the_engine_agrees(cli, tmp_path, monkeypatch):
    held_out, try_head = [], run.try_head
    monkeypatch.setattr(run, "try_head", lambda *args: held_out.extend(args[3]) or try_head(*args))
    runs, evaluate = [], trainer.evaluate

    def watch(head, *args):
        if not runs:  # the linear fit alone, with no attention
            with monkeypatch.context() as patch:
                patch.setitem(head.tensors, name := "mtp.attention.o_proj.weight", 0 * head.tensors[name])
                runs.append(evaluate(head, *args))
        runs.append(evaluate(head, *args))
        return runs[-1]

    monkeypatch.setattr(trainer, "evaluate", watch)
    head = tmp_path / "head"
    outcome = cli("train-head", TINY, "--out", head, "--from-scratch", "--minutes", 0.4, "--threads", 1)
    assert outcome.status == 0, outcome.err
    assert sorted(path.name for path in head.iterdir()) == ["head.json", "head.safetensors"]
    # At every token: the curve counts only where a draft starts, and a better head starts its drafts elsewhere.
    misses = [sum(text.count(0) for text in texts) for texts in runs]
    assert misses[-1] < misses[0] / 2, misses  # most of the linear fit's misses go
    assert misses[-1] < 0.9 * misses[1], misses  # and not only by the first weights' copying
    trained = config_of(head)["training"]["curve"][-1]["acceptance"]
    assert "held-out acceptance" in outcome.err
    assert all(f"{share:.1%}" in outcome.out for share in trained)
    assert "with the same tokens" in outcome.out

    prompts = [text.tokens[: text.prompt_tokens].tolist() for text in held_out]
    params = [plain_sampling(len(text.tokens) - text.prompt_tokens + 1, 0) for text in held_out]
    shares = []
    for folder in (head, write_head(tmp_path / "untrained", TINY, config_of(head)["vocabulary"])):
        with LLM(TINY, draft_head=folder, speculate="mtp", draft_tokens=DEPTH) as llm:
            shares.append(Acceptance.of_results(llm.generate(prompts, params)).shares)
    assert shares[0] == pytest.approx(trained, abs=0.03)
    assert shares[0][0] > shares[1][0] + 0.3

    again = cli("train-head", TINY, "--out", tmp_path / "again", "--start-from", head, *BRIEF)
    assert f"from {head}" in again.err
    assert config_of(tmp_path / "again")["training"]["curve"][0]["acceptance"][0] > 0.1


def test_the_models_own_head_is_the_default_start(cli, tmp_path):
    (tmp_path / "prompts").write_text("Write a class.\n")
    outcome = cli("train-head", TINY, "--out", tmp_path / "head", "--prompts", tmp_path / "prompts", *BRIEF)
    assert "from the model's own head" in outcome.err
    assert config_of(tmp_path / "head")["training"]["curve"][0]["acceptance"][0] > 0.2


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_next", "kimi_k3", "glm4_moe_lite", "gemma4", "qwen4", "inkling", "nemotron_h"]
)
def test_a_model_needs_no_tokenizer_and_no_head(cli, random_models, tmp_path, family):
    outcome = cli("train-head", random_models[family], "--out", tmp_path / "head", *BRIEF)
    assert outcome.status == 0, outcome.err
    assert "with the same tokens" in outcome.out


def test_a_killed_run_resumes(cli, spawn, tmp_path):
    head = tmp_path / "head"
    command = ["train-head", str(TINY), "--out", str(head), "--from-scratch", "--threads", "1", "--disk-limit", "4MiB"]
    child = spawn(*command, "--minutes", "0.5", terminal=["stderr"])
    while not (head / "unfinished" / "state.pt").exists():
        child.read_until(b"Training: loss")
    child.process.kill()
    child.process.wait()
    before = contents(head)
    text_bytes = len(before[head / "unfinished" / "text.bin"])

    steps = torch.load(head / "unfinished" / "state.pt")["steps"]

    assert "is unfinished" in cli("run", TINY, "Hi", "--draft-head", head).err
    assert "differs in its seed" in cli(*command, "--seed", 1).err
    assert contents(head) == before

    outcome = cli(*command, "--minutes", 0.001)
    assert "Resuming after" in outcome.err
    assert "Writing text" not in outcome.err
    training = config_of(head)["training"]
    assert training["tokens"] * 516 == pytest.approx(text_bytes, rel=0.01)
    assert training["curve"][-1]["steps"] == max(steps, 1)  # the budget was spent


@pytest.mark.usefixtures("work_clock")
def test_a_resumed_run_keeps_its_minutes(cli, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    command = "train-head", TINY, "--out", tmp_path / "head", "--threads", 1
    with monkeypatch.context() as patch:
        patch.setattr(run.Trainer, "step", interrupt)
        assert cli(*command, "--minutes", 0.1).status == 130
    assert "Trained for 0.1 minutes" in cli(*command).out


def test_a_saved_chat_is_training_text_but_for_its_last_answer(cli, tmp_path, monkeypatch):
    prompts, add = [], run.Corpus.add

    def watched(corpus, tokens, hidden, prompt_tokens, **kind):
        prompts.append(tokens[:prompt_tokens])
        add(corpus, tokens, hidden, prompt_tokens, **kind)

    monkeypatch.setattr(run.Corpus, "add", watched)
    turns = ["Name a bird.", "The marsh warbler.", "And a fish?", "The tench."]
    chat = [{"role": role, "content": turn} for role, turn in zip(["user", "assistant"] * 2, turns, strict=True)]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}), encoding="utf-8")
    outcome = cli("train-head", TINY, "--out", tmp_path / "head", "--prompts", tmp_path / "chats.jsonl", *BRIEF)
    assert outcome.status == 0, outcome.err
    assert prompts[-1] == chat_prompt(ModelFiles(TINY).prompts, chat[:-1]).token_ids


def test_an_answer_that_is_to_be_continued_stays():
    chat = [{"role": "user", "content": "Name a bird."}, {"role": "assistant", "content": "The marsh"}]
    files, line = ModelFiles(TINY), json.dumps({"messages": chat, "continue_final_message": True})
    [prompt] = encode_prompts("prompts", [(1, line)], files.prompts, plan_memory(files, EngineOptions()), None)
    assert files.tokenizer.decode(prompt.token_ids).endswith("The marsh")


def test_a_short_held_out_reply_is_replaced(cli, tmp_path, monkeypatch):
    record = writer._Job.record  # the first text, which is held out, is left with no steps
    monkeypatch.setattr(writer._Job, "record", lambda job, *args: job.index and record(job, *args))
    (tmp_path / "prompts").write_text("Write a class.\nWrite a loop.\n")
    outcome = cli("train-head", TINY, "--out", tmp_path / "head", "--prompts", tmp_path / "prompts", *BRIEF)
    assert outcome.status == 0, outcome.err


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (run.host, "available_memory_bytes", lambda: 1000, "at least"),
        (run.Workspace, "free_bytes", 1000, "too little room"),
    ],
)
def test_a_machine_that_is_too_small_is_an_error(cli, tmp_path, monkeypatch, owner, name, value, message):
    monkeypatch.setattr(owner, name, value)
    outcome = cli("train-head", TINY, "--out", tmp_path / "head", "--memory", "1GiB", *BRIEF)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "head").exists()


def test_a_head_that_cannot_be_timed_is_still_reported(cli, tmp_path, monkeypatch):
    def refuse(*_):
        raise OutriderError("It does not fit.")

    monkeypatch.setattr(run, "try_head", refuse)
    outcome = cli("train-head", TINY, "--out", tmp_path / "head", *BRIEF)
    assert "It does not fit" in outcome.err
    assert "greedy acceptance" in outcome.out


def test_nothing_is_overwritten_unasked(cli, random_models, tmp_path):
    head = tmp_path / "head"
    head.mkdir()
    (head / "notes.txt").write_text("mine")
    command = ("train-head", random_models["llama"], *BRIEF, "--out")
    assert "is not empty" in cli(*command, head).err
    assert "is a file" in cli(*command, head / "notes.txt", "--overwrite").err
    assert "Cannot write to" in cli(*command, head / "notes.txt" / "below").err
    assert cli(*command, head, "--overwrite").status == 0
    before = contents(head)
    outcome = cli(*command, head)
    assert (outcome.status, contents(head)) == (2, before)
    assert "already holds a head" in outcome.err
    assert before[head / "notes.txt"] == b"mine"
    assert "could lose the head" in cli(*command, head, "--overwrite", "--start-from", head).err

    with host.lock_folder(head):
        assert "is at work in" in cli(*command, head, "--overwrite").err


@pytest.mark.parametrize(
    ("prompts", "flags", "message"),
    [
        (b"", (), "is empty"),
        (b"\xef\xbb\xbf \r\n\r\n", (), "is empty"),
        (b"Hi\ncaf\xe9\n", (), "Line 2 of"),
        (b'{"prompt": "Hi"}\n\n{"promt": "Hi"}\n', (), "Line 3 of"),
        (b'{"prompt": "Hi"}\nHi\n', (), "Invalid JSON"),
        (b'[\n  {"prompt": "Hi"}\n]\n', (), "a JSON array"),
        (b'{\n  "prompt": "Hi"\n}\n', (), "one JSON object"),
        (b'{"prompt": [%s1]}' % (b"1," * 40000), (), "no room for a reply"),
        (None, (), "Cannot read"),
        (b"Hi", ("--minutes", "0"), "--minutes must be a number above 0"),
        (b"Hi", ("--device", "abacus"), "cannot use the device 'abacus'"),
        (b"Hi", ("--start-from", "nowhere"), "There is no folder nowhere"),
        (b"Hi", ("--start-from", "x", "--from-scratch"), "--start-from and --from-scratch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_found_before_the_weights_are_read(cli, weightless, tmp_path, prompts, flags, message):
    if prompts is not None:
        (tmp_path / "prompts").write_bytes(prompts)
    outcome = cli("train-head", weightless, "--out", tmp_path / "head", "--prompts", tmp_path / "prompts", *flags)
    assert outcome.status == 2
    assert message in outcome.err
    assert not (tmp_path / "head").exists()


def test_too_little_disk_is_an_error(cli, tmp_path):
    assert "too little to train on" in cli("train-head", TINY, "--out", tmp_path / "h", "--disk-limit", "1KiB").err


def test_without_torch_the_error_says_what_to_install(spawn, tmp_path):
    entry = "-c", "import sys; sys.modules['torch'] = None; from outrider.cli import main; main()"
    status, _, err = spawn("train-head", str(TINY), "--out", str(tmp_path / "head"), entry=entry).finish()
    assert status == 2
    assert b"Training needs torch" in err
    assert not (tmp_path / "head").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("is_batch", [False, True])
def test_prompt_files_read_alike(tmp_path, encoding, is_batch):
    turns = ["Café?", "{braces} are text"]
    chats = [[{"role": "user", "content": turn}] for turn in turns]
    lines = [json.dumps({"messages": chat, "max_tokens": 5}) for chat in chats] if is_batch else turns
    (tmp_path / "prompts").write_bytes(f"\r\n{lines[0]} \r\n\r\n{lines[1]}".encode(encoding))
    files = ModelFiles(TINY)
    plan, prompts = plan_memory(files, EngineOptions()), files.prompts
    encoded = encode_prompts("prompts", read_prompt_lines(str(tmp_path / "prompts")), prompts, plan, None)
    assert encoded == [chat_prompt(prompts, chat) for chat in chats]
