"""How to point each coding agent at a server for one run, without changing its own configuration."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from puna.errors import RequestError

_MAX_OUTPUT = 32000  # Claude Code's and OpenCode's own limit
# A CPU may take this long to prefill an agent's first prompt, while the agents give up after five or ten minutes.
_TIMEOUT_SECONDS = 4 * 3600
_KEY_VARIABLE = "PUNA_API_KEY"


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str
    model: str
    context: int
    has_vision: bool

    @property
    def max_output(self) -> int:
        """Agents keep this much of the context free, so it must leave most of it to the conversation."""
        return min(_MAX_OUTPUT, self.context // 4)


@dataclass(frozen=True)
class Setup:
    """An agent's arguments and environment. The key is never an argument, since other users can read a command line."""

    arguments: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class Agent:
    set_up: Callable[[Endpoint, Path], Setup]  # the path is a private folder that lasts as long as the run
    install: str
    least_context: int  # below this, its own prompt leaves little room


def _claude(endpoint: Endpoint, folder: Path) -> Setup:
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    models = ["ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers]
    timeouts = ["API_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS"]
    clouds = ["BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD"]
    environment = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.key,
        "ANTHROPIC_API_KEY": "",  # the user's real key is not for this server
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.max_output),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_TOTAL_TOKENS_REMINDER": "off",  # a count that changes in each turn would defeat the prefix cache
        "API_FORCE_IDLE_TIMEOUT": "0",
        **dict.fromkeys(models, endpoint.model),
        **dict.fromkeys(timeouts, str(1000 * _TIMEOUT_SECONDS)),
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in clouds},
    }
    # The `env` of the user's settings would win over the environment, but not over a file that is named here.
    settings = _write(folder / "settings.json", {"env": environment})
    return Setup(["--settings", settings, "--model", endpoint.model], environment)


def _codex(endpoint: Endpoint, folder: Path) -> Setup:
    overrides = {
        "model": endpoint.model,
        "model_context_window": endpoint.context,
        "model_provider": "puna",
        "model_providers.puna.name": "puna",
        "model_providers.puna.base_url": f"{endpoint.url}/v1",
        "model_providers.puna.wire_api": "responses",
        "model_providers.puna.env_key": _KEY_VARIABLE,
        "model_providers.puna.stream_idle_timeout_ms": 1000 * _TIMEOUT_SECONDS,
    }
    # Texts and numbers are written alike in JSON and in Codex's TOML.
    flags = [("-c", f"{name}={json.dumps(value, ensure_ascii=False)}") for name, value in overrides.items()]
    return Setup([word for flag in flags for word in flag], {_KEY_VARIABLE: endpoint.key})


def _opencode(endpoint: Endpoint, folder: Path) -> Setup:
    model = {
        "limit": {"context": endpoint.context, "output": endpoint.max_output},
        "modalities": {"input": ["text", "image"] if endpoint.has_vision else ["text"], "output": ["text"]},
        "tool_call": True,
    }
    options = {
        "baseURL": f"{endpoint.url}/v1",
        "apiKey": endpoint.key,
        "headerTimeout": 1000 * _TIMEOUT_SECONDS,
        "chunkTimeout": 1000 * _TIMEOUT_SECONDS,
    }
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {endpoint.model: model}}
    config = _inline_config("OPENCODE_CONFIG_CONTENT")
    config |= dict.fromkeys(["model", "small_model"], f"puna/{endpoint.model}")
    config["provider"] = {**config.get("provider", {}), "puna": provider}
    # With another provider at hand, OpenCode may fall back on it, and the code would leave the machine.
    config["enabled_providers"] = ["puna"]
    return Setup([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def _aider(endpoint: Endpoint, folder: Path) -> Setup:
    name = f"openai/{endpoint.model}"
    metadata = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": endpoint.context,
        "max_output_tokens": endpoint.max_output,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
        "supports_vision": endpoint.has_vision,
    }
    flags = {
        **dict.fromkeys(["--model", "--weak-model", "--editor-model"], name),
        "--openai-api-base": f"{endpoint.url}/v1",
        "--model-metadata-file": _write(folder / "metadata.json", {name: metadata}),
        "--timeout": str(_TIMEOUT_SECONDS),
    }
    return Setup([f"{flag}={value}" for flag, value in flags.items()], {"AIDER_OPENAI_API_KEY": endpoint.key})


AGENTS = {
    "claude": Agent(_claude, "npm install -g @anthropic-ai/claude-code", 65536),
    "codex": Agent(_codex, "npm install -g @openai/codex", 32768),
    "opencode": Agent(_opencode, "npm install -g opencode-ai", 32768),
    "aider": Agent(_aider, "pip install aider-install && aider-install", 8192),
}


def find_program(name: str) -> str:
    """The agents' own installers use folders that may not be on the path yet."""
    folders = [os.environ.get("PATH", os.defpath), *map(os.path.expanduser, ["~/.local/bin", f"~/.{name}/bin"])]
    if not (program := shutil.which(name, path=os.pathsep.join(folders))):
        raise RequestError(f"{name} is not installed; install it with `{AGENTS[name].install}`")
    return program


def _write(path: Path, content: object) -> str:
    path.write_text(json.dumps(content))
    return str(path)


def _inline_config(variable: str) -> dict[str, Any]:
    import msgspec

    try:
        config = msgspec.json.decode(os.environ.get(variable) or "{}", type=dict[str, Any])
        msgspec.convert(config.get("provider", {}), dict)
    except msgspec.DecodeError as error:
        raise RequestError(f"{variable} is not a JSON object that puna can add to: {error}") from error
    return config
