"""The subcommands. Each imports what it needs, so that the quick ones start quickly."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from kvfs.cli.ask_options import ask_options
from kvfs.cli.options import OWN_OPTIONS, cache_dir_option, mount_options
from kvfs.daemon import mounts
from kvfs.daemon.config import Config
from kvfs.errors import KvfsError, describe
from kvfs.sizes import format_size


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this
        except (KvfsError, OSError) as error:
            raise click.ClickException(describe(error)) from None


class _MountPoint(click.Path):
    """Completes like a directory, but never looks at it: its daemon may be dead."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return mounts.resolve(value)


_directory = click.argument("directory", type=_MountPoint(file_okay=False))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kvfs")
def main() -> None:
    """Keep the prompts that a local model has read, as files."""


@main.command()
@_directory
@mount_options
@click.pass_context
def mount(
    context: click.Context,
    /,
    directory: Path,
    models_dir: str | None,
    models_preset: str | None,
    foreground: bool,
    no_page_cache: bool,
    **rest: Any,
) -> None:
    """Mount models' prompt cache on DIRECTORY.

    Each option is also an environment variable, like KVFS_CACHE_DIR.
    """
    from kvfs.cli.catalog import catalog
    from kvfs.daemon.default_dir import carry_over

    # Or numpy starts a thread for each core, which spins, in the daemon and in each child.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    models, has_default = catalog(context, models_dir, models_preset), bool(rest["model"])
    rest = {name: value for name, value in rest.items() if name not in OWN_OPTIONS}
    rest["cache_dir"] = rest["cache_dir"] or str(carry_over())
    config = Config(str(directory), models, has_default, page_cache=not no_page_cache, **rest)
    if foreground:
        from kvfs.daemon.main import run

        run(config, lambda notice: click.echo(f"kvfs is mounted on {directory}", err=True))
    else:
        from kvfs.daemon.background import start

        if notice := start(config):
            click.echo(f"{models[0].name}: {notice}", err=True)


@main.command()
@_directory
@click.option(
    "--timeout",
    type=click.FloatRange(0),
    default=120,
    show_default=True,
    help="Seconds to wait for pending asks, and for uploads to the remote.",
)
def unmount(directory: Path, timeout: float) -> None:
    """Wait for pending asks, store all finished work, and stop the daemon."""
    from kvfs.cli.unmount import unmount

    unmount(directory, timeout)


@main.command()
@_directory
@click.option("--watch", is_flag=True, help="Keep drawing until interrupted.")
@click.option("--all", "everything", is_flag=True, help="Show every prefix, however many.")
@click.option("--json", "as_json", is_flag=True, help="Print all of it once, for a program.")
def status(directory: Path, watch: bool, everything: bool, as_json: bool) -> None:
    """Show the models, the prefixes, the quota and running work."""
    from kvfs.cli.status import print_json, show

    if as_json and watch:
        raise click.UsageError("give --json or --watch, not both")
    if as_json:
        print_json(mounts.mount_around(directory))
    else:
        show(mounts.mount_around(directory), watch=watch, everything=everything)


@main.command()
@click.argument("prefix", type=_MountPoint(file_okay=False))
@click.argument("question", required=False)
@click.option("--say", is_flag=True, help="Add the turn to the prefix's conversation.")
@ask_options
def ask(prefix: Path, question: str | None, say: bool, **flags: Any) -> None:
    """Print PREFIX's answer to QUESTION, which standard input follows.

    The other options are the keys of options.json. It fails if the answer is cut short.
    """
    from kvfs.cli.ask import ask

    with _stoppable():
        ask(prefix, question, {k: v for k, v in flags.items() if v not in (None, ())}, say=say)


@main.command()
@click.argument("prefix", type=_MountPoint(file_okay=False))
@click.argument("files", nargs=-1, type=click.Path(readable=False))
@click.option("--watch", is_flag=True, help="Follow the files until interrupted.")
def warm(prefix: Path, files: tuple[str, ...], watch: bool) -> None:
    """Make FILES, and the text files in any directories, the system source of PREFIX.

    Without FILES, recompute what is missing of each prefix under PREFIX.
    """
    from kvfs.cli.warm import refill, warm

    if watch and not files:
        raise click.UsageError("give the files to --watch")
    with _stoppable():
        if files:
            warm(prefix, [Path(os.path.abspath(file)) for file in files], watch=watch)
        else:
            refill(prefix)


@contextmanager
def _stoppable() -> Iterator[None]:
    """A signal lets it tidy up, and then ends it as if it had not, which a shell's loop heeds."""
    received: int = signal.SIGINT

    def stop(number: int, frame: object) -> None:
        nonlocal received
        received = number
        raise KeyboardInterrupt

    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, stop)
    try:
        yield
    except (KeyboardInterrupt, BrokenPipeError) as error:
        received = signal.SIGPIPE if isinstance(error, BrokenPipeError) else received
        signal.signal(received, signal.SIG_DFL)
        signal.raise_signal(received)


@main.command()
@cache_dir_option
def check(cache_dir: str | None) -> None:
    """Audit an unmounted cache directory, checksums included."""
    from kvfs.daemon.check import check
    from kvfs.daemon.default_dir import current

    found = check(Path(cache_dir) if cache_dir else current())
    for problem in found.problems:
        click.echo(problem)
    click.echo(
        f"{found.blobs} whole blobs ({format_size(found.size)}), {len(found.damage)} damaged, "
        f"{len(found.leftovers)} left over"
    )
    if found.problems:
        raise click.ClickException("no user's file is affected: mount it, and kvfs replaces these")
