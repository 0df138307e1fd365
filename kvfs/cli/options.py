"""The options of `kvfs mount`. Each is also a KVFS_* environment variable."""

from collections.abc import Callable
from typing import Any

import click

from kvfs.engine.settings import CACHE_TYPES, DEFAULT_MAX_CONTEXT, Settings
from kvfs.errors import BadInput
from kvfs.sizes import parse_size

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except BadInput as error:
        raise click.BadParameter(str(error)) from None


def _layers(text: str) -> int:
    return -1 if text == "all" else int(text)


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
    _option("-m", "--model", type=click.Path(), required=True, help="GGUF or hf:OWNER/REPO/FILE."),
    cache_dir_option,
    _option("--quota", type=_size, metavar="SIZE", help="Like 20G.  [default: 10% of the disk]"),
    _flag("--foreground", "Stay attached instead of going to the background."),
    _flag("--no-page-cache", "Keep state out of the kernel's page cache."),
    _flag("--allow-other", "Let other users in, as file modes permit."),
    _flag("--read-only", "Refuse every change through the mount."),
    _option("--port", type=click.IntRange(1, 65535), help="Serve the OpenAI API on this port."),
    _option("--host", default="127.0.0.1", help="Any but loopback needs --api-key."),
    _option("--api-key", help="The Bearer token that HTTP clients must send."),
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
    _option("-ngl", "--n-gpu-layers", type=_layers, metavar="N", default="all"),
    _option("--flash-attn", type=click.Choice(["on", "off"]), default="on"),
    _option("--cache-type-k", **_CACHE_TYPE),
    _option("--cache-type-v", **_CACHE_TYPE),
    _option(
        "--chat-template-file",
        type=click.Path(exists=True, dir_okay=False, resolve_path=True),
        help="A Jinja template to use instead of the model's.",
    ),
)


def mount_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_MOUNT_OPTIONS):
        command = option(command)
    return command
