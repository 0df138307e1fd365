"""The options of `kvfs mount`. Each is also a KVFS_* environment variable."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

import click

from kvfs.engine.settings import ALL_LAYERS, CACHE_TYPES, DEFAULT_MAX_CONTEXT, LOAD_MODES, Settings
from kvfs.errors import BadInput
from kvfs.sizes import parse_size

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

TEMPLATE = "chat_template_file"
OWN_OPTIONS = (*(field.name for field in fields(Settings)), TEMPLATE)  # each model has its own


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except BadInput as error:
        raise click.BadParameter(str(error)) from None


def _layers(text: str) -> int | None:
    if not (text in ("auto", "all", "-1") or text.isdecimal()):
        raise click.BadParameter(f"{text!r} is not auto, all or a number")
    return None if text == "auto" else ALL_LAYERS if text == "all" else min(int(text), 2**16)


def _override(text: str) -> str:
    if not re.fullmatch(r"[^=,]+=[^=,]+(,[^=,]+=[^=,]+)*", text):
        raise click.BadParameter(f"{text!r} is not like PATTERN=CPU")
    for pattern, _ in Settings("", override_tensor=[text]).overrides:
        try:
            re.compile(pattern)
        except re.error as error:
            raise click.BadParameter(f"{pattern!r} is no regular expression: {error}") from None
    return text


def _shares(text: str) -> list[float]:
    with suppress(ValueError):
        shares = [float(share) for share in re.split("[,/]", text)]
        if min(shares) >= 0 and 0 < sum(shares) < math.inf:
            return shares
    raise click.BadParameter(f"{text!r} is not a share for each GPU, like 3,1 or 3/1")


def _origins(text: str) -> list[str]:
    origins = [origin.strip().removesuffix("/").lower() for origin in text.split(",")]
    if wrong := [o for o in origins if not re.fullmatch(r"[a-z][\w+.-]*://[^/*\s]+", o)]:
        raise click.BadParameter(f"{wrong[0]!r} is not an origin like https://chat.example")
    return origins


def _option(*names: str, **settings: Any) -> Decorator:
    variable = "KVFS_" + names[-1].removeprefix("--").replace("-", "_").upper()
    return click.option(*names, envvar=variable, show_default=True, **settings)


def _flag(name: str, explanation: str) -> Decorator:
    return _option(name, is_flag=True, help=explanation)


cache_dir_option = _option(
    "--cache-dir",
    type=click.Path(resolve_path=True),
    help="Where files and state are kept.  [default: $XDG_STATE_HOME/kvfs]",
)

_CACHE_TYPE = {"type": click.Choice(list(CACHE_TYPES)), "default": Settings.cache_type_k}
_MOUNT_OPTIONS = (
    _option("-m", "--model", type=click.Path(), help="GGUF, hf:OWNER/REPO/FILE, or a name."),
    _option("--models-dir", type=click.Path(exists=True, file_okay=False), help="More models."),
    _option(
        "--models-preset",
        type=click.Path(exists=True, dir_okay=False),
        help="An INI file of models and their options.",
    ),
    _option("--models-max", type=click.IntRange(0), default=1, help="Loaded at once. 0 is any."),
    _option(
        "--sleep-idle-seconds",
        type=click.IntRange(-1),
        default=-1,
        help="Unload a model that has been idle so long. -1 is never.",
    ),
    cache_dir_option,
    _option("--quota", type=_size, metavar="SIZE", help="Like 20G.  [default: 10% of the disk]"),
    _flag("--foreground", "Stay attached instead of going to the background."),
    _flag("--no-page-cache", "Keep state out of the kernel's page cache."),
    _flag("--allow-other", "Let other users in, as file modes permit."),
    _flag("--read-only", "Refuse every change through the mount."),
    _option("--port", type=click.IntRange(1, 65535), help="Serve the HTTP APIs on this port."),
    _option("--host", default="127.0.0.1", help="Any but loopback needs --api-key."),
    _option("--api-key", help="The key that HTTP clients must send."),
    _option("--cors-origins", type=_origins, metavar="URL,URL", help="Apps that may call too."),
    _option("--remote", metavar="URL", help="Share state through s3://, file:// and the like."),
    _flag("--remote-read-only", "Fetch from the remote, but upload nothing."),
    _flag("--remote-auto", "Upload HTTP conversations too."),
    _option(
        "-c",
        "--ctx-size",
        type=click.IntRange(0, 2**24),
        help=f"Tokens of context.  [default: the model's, at most {DEFAULT_MAX_CONTEXT}]",
    ),
    _option(
        "--parallel",
        type=click.IntRange(1, 128),
        default=Settings.parallel,
        help="Requests that run at once.",
    ),
    _option(
        "-t",
        "--threads",
        type=click.IntRange(1, 512),
        help="[default: one for each performance core]",
    ),
    _option(
        "-ngl",
        "--n-gpu-layers",
        type=_layers,
        metavar="N",
        default="auto",
        help="Or all. auto is as many as fit.",
    ),
    _option(
        "-ncmoe",
        "--n-cpu-moe",
        type=click.IntRange(0, 2**12),
        default=0,
        help="Keep the experts of the first so many layers on the CPU.",
    ),
    _option(
        "-ot",
        "--override-tensor",
        type=_override,
        metavar="PATTERN=BUFFER",
        multiple=True,
        help="Where the tensors with such names go.",
    ),
    _option("-ts", "--tensor-split", type=_shares, metavar="N,N", help="Each GPU's share."),
    _option("--load-mode", type=click.Choice(list(LOAD_MODES)), default=Settings.load_mode),
    _option("--flash-attn", type=click.Choice(["on", "off"]), default="on"),
    _option("--cache-type-k", **_CACHE_TYPE),
    _option("--cache-type-v", **_CACHE_TYPE),
    _option(
        "--chat-template-file",
        type=click.Path(exists=True, dir_okay=False, resolve_path=True),
        help="A Jinja template to use instead of the model's.",
    ),
)


def together(options: Sequence[Decorator]) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


mount_options = together(_MOUNT_OPTIONS)
