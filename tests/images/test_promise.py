"""With images too, a request's output depends on no drafter, batch, chunk, cache or thread count."""

import random

import pytest

from outrider import SamplingParams
from outrider.errors import RequestError
from outrider.text import Conversation
from tests.images.cases import CHAT, ONE_EACH, PICTURES, user, write_checkpoint
from tests.support.heads import write_head
from tests.support.on_gpu import ON_GPU, Knowing, assert_same_outputs, needs_gpu
from tests.support.pictures import noise, saved
from tests.support.stepping import Job, add, open_service, output_of, poison, run_jobs, watch_steps

CASES = ("smolvlm", "qwen35", "gemma4-small", "gemma4-large")
PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=12, logprobs=2, ignore_eos=True)
PLAIN = {"speculate": "off", "prefix_cache": False}
LIKE_THE_FIRST = noise(*PICTURES[0].size, seed=2)
LONG = "a question that takes up more than a block or two of the cache, " * 2


def run(service, *chats, arrivals=None, params=PARAMS):
    prompts = [service.prompts.build(Conversation(chat)) for chat in chats]
    return run_jobs(service, [Job(p, params, at) for p, at in zip(prompts, arrivals or [0] * len(chats), strict=True)])


def alone(model, *chats, params=PARAMS):
    with open_service(model, **PLAIN) as service:
        return [output_of(run(service, chat, params=params)[0]) for chat in chats]


@pytest.mark.parametrize("case", CASES)
def test_any_schedule_gives_the_same_output(seeing, case):
    chats = [
        CHAT,
        CHAT[:1],
        [user("Look:", LIKE_THE_FIRST, "What is it?")],
        [user(PICTURES[0], PICTURES[0], PICTURES[1])],
        [user("Look:", PICTURES[0], LONG)],
        [user(LONG)],
    ]
    params = SamplingParams(temperature=0.8, seed=1, max_tokens=40, logprobs=2, ignore_eos=True)
    expected, rng, stats = alone(seeing(case), *chats, params=params), random.Random(0), []
    assert len({str(output) for output in expected}) == len(chats)
    drafters = [{"draft_memory": "1MiB"}, {"draft_model": seeing(case)}, {"speculate": "off"}]
    for drafter, chunk in zip(drafters, (7, 33, 200), strict=True):
        options = drafter | {"prefill_chunk": chunk, "threads": rng.choice([1, 2]), "kv_tokens": 384}
        with open_service(seeing(case), **options, draft_tokens=None if chunk == 200 else 3) as service:
            poison(service)
            order = rng.choices(range(len(chats)), k=3) + rng.sample(range(len(chats)), len(chats))
            arrivals = [rng.randrange(12) for _ in order]
            results = run(service, *(chats[i] for i in order), arrivals=arrivals, params=params)
        assert [output_of(result) for result in results] == [expected[i] for i in order]
        stats += [result.stats for result in results]
    assert all(sum(getattr(s, count) for s in stats) for count in ("preemptions", "cached_tokens", "drafted_tokens"))


@pytest.mark.parametrize("case", ONE_EACH)
def test_any_schedule_gives_the_same_prompt_logprobs(seeing, case):
    pictures, params = (PICTURES[0], LIKE_THE_FIRST), SamplingParams(max_tokens=0, prompt_logprobs=1)
    chats = [[user("Look:", picture, *ending)] for picture in pictures for ending in ([], ["Noise?"])]
    with open_service(seeing(case), **PLAIN) as service:
        expected = [run(service, chat, params=params)[0].prompt_logprobs for chat in chats]
    assert len(set(map(str, expected))) == len(chats)
    for chunk in (7, 200):
        with open_service(seeing(case), prefill_chunk=chunk) as service:
            poison(service)
            results = run(service, *chats * 2, arrivals=[0, 0, 1, 3, 9, 20, 40, 60], params=params)
        assert [result.prompt_logprobs for result in results] == expected * 2
        assert results[-1].stats.cached_tokens


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_follow_up_encodes_no_image_again(seeing, case, prefix_cache):
    with open_service(seeing(case), prefix_cache=prefix_cache) as service:
        [first] = run(service, CHAT[:1])
        if prefix_cache:
            service.vision._kept.clear()  # as other images would, in time
        [second] = run(service, CHAT)
        assert service.vision.num_encoded == 2
    assert (second.stats.cached_tokens > first.stats.prompt_tokens - 20) == prefix_cache
    assert [output_of(second)] == alone(seeing(case), CHAT)


@pytest.mark.parametrize("case", CASES)
def test_two_images_share_no_state_in_memory_or_on_disk(seeing, tmp_path, case):
    first, other = ([user(LONG, picture, LONG)] for picture in (PICTURES[0], LIKE_THE_FIRST))
    [expected] = alone(seeing(case), other)
    text_tokens = len(LONG) + 12  # those before the image's first

    def cached_tokens(model, *chats, **options):
        with open_service(model, cache_dir=tmp_path / "cache", **options) as service:
            results = [run(service, chat)[0] for chat in chats]
            assert service.vision.num_encoded == sum(r.stats.cached_tokens < text_tokens for r in results)
        return results[-1].stats.cached_tokens, output_of(results[-1])

    cached_tokens(seeing(case), first)
    for chats in ([other], [first, other]):
        cached, output = cached_tokens(seeing(case), *chats)
        assert output == expected
        assert (cached < text_tokens) == (chats == [other])
    assert cached_tokens(write_checkpoint(tmp_path / "other", case, tower_seed=2), first)[0] < text_tokens
    assert cached_tokens(seeing(case), first, max_image_tokens=20)[0] < text_tokens
    with open_service(seeing(case)) as service:
        results = [run(service, chat)[0] for chat in (first, other)]
        tokens_only = service.prompts.build(Conversation(first)).token_ids
        results += run_jobs(service, [Job(tokens_only, PARAMS)])
    assert output_of(results[1]) == expected
    assert max(result.stats.cached_tokens for result in results) < text_tokens


@pytest.mark.parametrize("case", ["qwen35", "gemma4-large"])  # with grid positions, and with rows that see ahead
@needs_gpu
def test_a_gpu_gives_the_cpus_bits(seeing, case):
    params = SamplingParams(temperature=0.8, seed=1, max_tokens=4, logprobs=2, ignore_eos=True)
    sizes = {"max_context": 160, "max_seqs": 2, "max_image_tokens": 16, "cache_memory": "2MiB"}
    with open_service(seeing(case), **PLAIN, **sizes | {"cache_memory": None}, arithmetic="universal") as cpu:
        prompts = [cpu.prompts.build(Conversation(chat)) for chat in (CHAT[:1], CHAT)]
        jobs = [Job(prompt, params, arrival) for prompt, arrival in zip(prompts, (0, 6), strict=True)]
        expected = run_jobs(cpu, jobs)
    with open_service(seeing(case), **ON_GPU, **sizes, prefill_chunk=20, draft_tokens=2) as gpu:
        assert not gpu.plan.cpu_work
        _, follow_up = assert_same_outputs(gpu, jobs, expected)
        assert gpu.vision.num_encoded == 2
    assert follow_up.stats.cached_tokens > 16


@pytest.mark.parametrize("case", ONE_EACH)
def test_accepted_drafts_after_an_image_change_nothing(seeing, case):
    with open_service(seeing(case), **PLAIN) as service:
        [expected] = run(service, CHAT)
        proposer = Knowing([Job(service.prompts.build(Conversation(CHAT)).token_ids)], [expected])
    with open_service(seeing(case), speculate=proposer, draft_tokens=4) as service:
        results = [run(service, CHAT)[0] for _ in range(2)]
    assert [output_of(result) for result in results] == [output_of(expected)] * 2
    assert all(result.stats.accepted_tokens >= 5 for result in results)
    assert results[1].stats.cached_tokens


@pytest.mark.parametrize("case", ONE_EACH)
def test_a_trained_head_that_reads_an_images_embeddings_changes_nothing(seeing, case, tmp_path):
    head = write_head(tmp_path / "head", seeing(case), range(20))
    with open_service(seeing(case), draft_head=head, speculate="mtp", draft_tokens=3) as service:
        results = [run(service, CHAT)[0] for _ in range(2)]
    assert [output_of(result) for result in results] == alone(seeing(case), CHAT) * 2
    assert all(result.stats.drafted_tokens for result in results)
    assert results[1].stats.cached_tokens


def test_choices_and_rivals_encode_each_image_once(seeing, monkeypatch):
    monkeypatch.setattr("outrider.loading.tower_plan._MOST_KEPT_BYTES", 0)
    with open_service(seeing("qwen35"), **PLAIN, prefill_chunk=16) as service:
        steps = watch_steps(service)
        run(service, *([user(noise(64, 64, seed))] for seed in range(3)))
        assert service.vision.num_encoded == 3
    assert max(sum(bool(chunk.embeddings) for chunk in step.chunks) for step in steps) == 1


@pytest.mark.parametrize("case", CASES)
def test_a_chat_goes_on_while_an_image_is_encoded(seeing, case):
    with open_service(seeing(case), **PLAIN) as service:
        steps = watch_steps(service)
        results = run(service, [user("Hi")], CHAT[:1])
    turns = 1 + 2 * (3 if case == "smolvlm" else 1)  # a pause after each layer of each tile
    assert [bool(step.chunks[-1].embeddings) for step in steps].index(True) == turns
    assert all(step.chunks[0].slot == steps[0].chunks[0].slot for step in steps[:turns])
    assert list(map(output_of, results)) == alone(seeing(case), [user("Hi")], CHAT[:1])


def test_a_cancelled_image_frees_the_tower_and_spoils_no_other(seeing):
    other = [user("Look:", LIKE_THE_FIRST, "What is it?")]
    with open_service(seeing("smolvlm")) as service:
        cancelled = add(service, Conversation(CHAT[:1]), PARAMS)
        for _ in range(4):
            service.engine.step()
        cancelled.cancel()
        results = run(service, other)
        assert service.vision.num_encoded == 1
        results += run(service, CHAT[:1])
    assert list(map(output_of, results)) == alone(seeing("smolvlm"), other, CHAT[:1])


def test_an_older_prompt_does_not_take_the_tower_in_the_middle_of_an_image(seeing):
    with open_service(seeing("smolvlm"), **PLAIN, prefill_chunk=40) as service:
        begun, turns = [], service.vision._turns
        service.vision._turns = lambda image: begun.append(image.width) or turns(image)
        run(service, [user(LONG, PICTURES[1])], CHAT[:1])
    assert begun == [picture.width for picture in PICTURES]


def test_a_damaged_image_is_refused_before_the_tower_is_loaded(seeing):
    with open_service(seeing("qwen35")) as service:
        with pytest.raises(RequestError, match="Image 1 is damaged or cut short"):
            add(service, Conversation([user(saved(PICTURES[0])[:-200])]), PARAMS)
        run(service, [user(LONG)])
        assert not service.vision.is_loaded


def test_an_image_that_cannot_be_encoded_fails_alone(seeing, monkeypatch):
    def fail(*_):
        yield
        raise MemoryError

    with open_service(seeing("qwen35"), **PLAIN) as service:
        monkeypatch.setattr(service.vision, "_turns", fail)
        failing = add(service, Conversation(CHAT), PARAMS)
        [result] = run(service, [user(LONG)])
    with pytest.raises(RequestError, match="no memory to encode Image 1"):
        failing.result()
    assert [output_of(result)] == alone(seeing("qwen35"), [user(LONG)])


def test_a_typed_image_token_is_text(seeing):
    with open_service(seeing("smolvlm")) as service:
        [plain], [typed] = (run(service, [user(text, PICTURES[0])]) for text in ("[image]", "<image>"))
    assert typed.stats.prompt_tokens == plain.stats.prompt_tokens
