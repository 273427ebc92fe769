"""How each agent is pointed at a server for one run.

A setting goes where it outranks the user's own, or their code could reach another provider. The key never goes on a
command line, which other users can read.
"""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from outrider import host

_PATIENCE_SECONDS = 3600  # a CPU may take many minutes to read an agent's prompt
_MOST_OUTPUT_TOKENS = 32_000


@dataclass(frozen=True)
class Endpoint:
    """What an agent must know of the server."""

    url: str
    key: str
    model: str
    context: int
    sees_images: bool

    @property
    def output_tokens(self) -> int:
        """The longest reply, for an agent that keeps that much of the context free."""
        return min(self.context // 4, _MOST_OUTPUT_TOKENS)


@dataclass(frozen=True)
class Setup:
    """An agent's arguments, the user's among them, and what to add to its environment."""

    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Agent:
    """A program that can be launched. `set_up` gets its path, the user's arguments and a private folder."""

    title: str
    installation: str
    least_context: int  # for its own prompt, and some work
    set_up: Callable[[Endpoint, str, list[str], Path], Setup]


def _codex(endpoint: Endpoint, program: str, arguments: list[str], folder: Path) -> Setup:
    settings = {
        "model": endpoint.model,
        "model_provider": "outrider",
        "model_context_window": endpoint.context,
        "web_search": "disabled",
        "model_providers.outrider.name": "Outrider",
        "model_providers.outrider.base_url": f"{endpoint.url}/v1",
        "model_providers.outrider.wire_api": "responses",
        "model_providers.outrider.env_key": "OUTRIDER_API_KEY",
    }
    flags = [f"--config={name}={json.dumps(value)}" for name, value in settings.items()]
    return Setup([*flags, *arguments], {"OUTRIDER_API_KEY": endpoint.key})


def _claude(endpoint: Endpoint, program: str, arguments: list[str], folder: Path) -> Setup:
    roles = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    roles += ["ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"]
    clouds = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
    environment = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.key,
        "ANTHROPIC_API_KEY": "",
        **dict.fromkeys(roles, endpoint.model),
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in clouds},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.output_tokens),
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",  # or it rewrites the model in the user's settings
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(_PATIENCE_SECONDS * 1000),
    }
    settings = _write(folder / "settings.json", json.dumps({"env": environment}))  # the user's outrank the environment
    return Setup(["--settings", settings, *arguments], environment)


def _aider(endpoint: Endpoint, program: str, arguments: list[str], folder: Path) -> Setup:
    model = f"openai/{endpoint.model}"
    facts = {
        **dict.fromkeys(("max_tokens", "max_input_tokens", "max_output_tokens"), endpoint.context),
        **dict.fromkeys(("input_cost_per_token", "output_cost_per_token"), 0),
        "litellm_provider": "openai",
        "mode": "chat",
        "supports_vision": endpoint.sees_images,
    }
    variables = {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE", "AIDER_OPENAI_API_BASE"), f"{endpoint.url}/v1"),
        **dict.fromkeys(("OPENAI_API_KEY", "AIDER_OPENAI_API_KEY"), endpoint.key),
    }
    flags = {
        **dict.fromkeys(("model", "weak-model", "editor-model"), model),
        "model-metadata-file": _write(folder / "metadata.json", json.dumps({model: facts})),
        # A project's .env outranks the environment, and this file is read after it.
        "env-file": _write(folder / "env", "".join(f"{name}={value}\n" for name, value in variables.items())),
        "timeout": _PATIENCE_SECONDS,
    }
    return Setup([*(f"--{name}={value}" for name, value in flags.items()), *arguments])


def _opencode(endpoint: Endpoint, program: str, arguments: list[str], folder: Path) -> Setup:
    model = {
        "name": endpoint.model,
        "tool_call": True,
        "limit": {"context": endpoint.context, "output": endpoint.output_tokens},
        "modalities": {"input": ["text", "image"] if endpoint.sees_images else ["text"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Outrider",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": endpoint.key, "timeout": _PATIENCE_SECONDS * 1000},
        "models": {endpoint.model: model},
    }
    config = {
        "provider": {"outrider": provider},
        "enabled_providers": ["outrider"],
        **dict.fromkeys(("model", "small_model"), f"outrider/{endpoint.model}"),
    }
    # OpenCode 2 would otherwise join its background server, which has the user's own provider.
    usage = subprocess.run(host.command_line([program, "--help"]), stdin=subprocess.DEVNULL, capture_output=True)
    if b"--standalone" in usage.stdout + usage.stderr and "--standalone" not in arguments:
        end = [*arguments, "--"].index("--")
        arguments = [*arguments[:end], "--standalone", *arguments[end:]]
    return Setup(arguments, {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def _write(path: Path, text: str) -> str:
    path.write_bytes(text.encode())
    return str(path)


AGENTS = {  # by command
    "codex": Agent("Codex", "npm install -g @openai/codex", 32_768, _codex),
    "claude": Agent("Claude Code", "npm install -g @anthropic-ai/claude-code", 65_536, _claude),
    "aider": Agent("Aider", "pipx install --python python3.12 aider-chat", 8192, _aider),
    "opencode": Agent("OpenCode", "npm install -g opencode-ai", 32_768, _opencode),
}
