"""Synthetic request traces for the prefix cache. Each is seeded, and its tokens are random ids."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_HEADER, _THINK, _END = [1, 2, 3], [4, 5], [6, 3]  # an assistant's turn opens, opens its reasoning, and ends


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    output: list[int]
    boundaries: tuple[int, ...]  # as the text layer finds them


Session = Iterator[Turn]


def _text(rng: random.Random, median_tokens: int) -> list[int]:
    return rng.choices(range(10, 50_000), k=max(4, round(median_tokens * rng.lognormvariate(0, 0.6))))


def _ask(system: list[int], history: list[int], output: list[int]) -> Turn:
    return Turn(system + history + _HEADER + _THINK, output + _END[:1], (len(system), len(system) + len(history) + 1))


def _chat(rng: random.Random, system: list[int], num_turns: int, reasoning_tokens: int) -> Session:
    """The template drops each turn's reasoning from the history."""
    history: list[int] = []
    for _ in range(num_turns):
        history += _text(rng, 60) + _END
        answer = _text(rng, 250)
        yield _ask(system, history, _text(rng, reasoning_tokens) + answer)
        history += _HEADER + answer + _END


def _agent(rng: random.Random, system: list[int]) -> Session:
    """Reasoning stays during a tool loop. The user's next message strips it from the whole loop."""
    history: list[int] = []
    for _ in range(rng.randint(1, 3)):
        history += _text(rng, 120) + _END
        stripped = list(history)
        for _ in range(rng.randint(3, 10)):
            reasoning, call, result = _text(rng, 100), _text(rng, 60), _text(rng, 500)
            yield _ask(system, history, reasoning + call)
            history += _HEADER + _THINK + reasoning + call + _END + result + _END
            stripped += _HEADER + call + _END + result + _END
        history = stripped


def _edits(rng: random.Random, system: list[int]) -> Session:
    document, question = _text(rng, 5000), _text(rng, 30)
    for _ in range(8):
        yield _ask(system, document + question + _END, _text(rng, 150))
        place = rng.randrange(len(document))
        document[place : place + 20] = _text(rng, 20)


def _interleave(rng: random.Random, sessions: list[Session], at_once: int) -> list[Turn]:
    turns = []
    while sessions:
        session = rng.choice(sessions[:at_once])
        if turn := next(session, None):
            turns.append(turn)
        else:
            sessions.remove(session)
    return turns


def _fixed(rng: random.Random, num_tokens: int) -> list[int]:
    return rng.choices(range(10, 50_000), k=num_tokens)


def chat(rng: random.Random) -> list[Turn]:
    system = _fixed(rng, 40)
    return _interleave(rng, [_chat(rng, system, rng.randint(2, 12), 400) for _ in range(40)], at_once=6)


def agent(rng: random.Random) -> list[Turn]:
    system = _fixed(rng, 3000)
    return _interleave(rng, [_agent(rng, system) for _ in range(12)], at_once=4)


def shared_system(rng: random.Random) -> list[Turn]:
    system = _fixed(rng, 2000)
    return _interleave(rng, [_chat(rng, system, rng.randint(1, 3), 100) for _ in range(120)], at_once=16)


def edit(rng: random.Random) -> list[Turn]:
    system = _fixed(rng, 40)
    return _interleave(rng, [_edits(rng, system) for _ in range(16)], at_once=4)


def mix(rng: random.Random) -> list[Turn]:
    """Agents, with up to six short requests (a title, a summary, a check) between two turns."""
    systems, turns = [_fixed(rng, 60) for _ in range(3)], []
    for turn in agent(rng):
        turns.append(turn)
        turns += [_ask(rng.choice(systems), _text(rng, 200) + _END, _text(rng, 30)) for _ in range(rng.randint(0, 6))]
    return turns


TRACES: dict[str, Callable[[random.Random], list[Turn]]] = {
    trace.__name__.replace("_", " "): trace for trace in (chat, agent, shared_system, edit, mix)
}
