"""The keys of options.json as flags. The daemon checks their values."""

import json
from typing import Any

import click

from kvfs.cli.options import together


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None


def _tool_choice(text: str) -> Any:
    return text if text in ("auto", "none", "required") else {"function": {"name": text}}


def _labels(text: str) -> Any:
    return _json(text) if text.startswith("[") else [label.strip() for label in text.split(",")]


_FLAGS = [
    click.option("-m", "--model", help="One of the mount's models."),
    *(click.option(f"--{name}", type=int) for name in ("max-tokens", "top-k", "seed")),
    *(click.option(f"--{name}", type=float) for name in ("temperature", "top-p", "min-p")),
    *(click.option(f"--{n}-penalty", type=float) for n in ("presence", "frequency", "repeat")),
    click.option("--stop", multiple=True),
    click.option("--choices", type=_labels, metavar="A,B", help="Or a JSON list."),
    click.option("--format", type=click.Choice(["text", "json"])),
    click.option("--grammar", metavar="GBNF"),
    *(
        click.option(f"--{name}", type=_json, metavar="JSON")
        for name in ("json-schema", "logit-bias", "chat-template-kwargs")
    ),
    click.option("--tool-choice", type=_tool_choice, metavar="auto|none|required|TOOL"),
    click.option("--logprobs/--no-logprobs", default=None),
    click.option("--top-logprobs", type=int),
    click.option("--draft/--no-draft", default=None),
]
ask_options = together(_FLAGS)
