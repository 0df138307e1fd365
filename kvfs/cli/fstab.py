"""`mount.kvfs`, which mount(8) runs for an fstab line of type kvfs."""

import os
import re

import click

from kvfs.cli.commands import main as kvfs
from kvfs.cli.commands import mount

# Options that are meant for mount(8) or systemd, that every kvfs mount has anyway, or that tune
# what it does not have: access times, and a write-back cache.
_GENERIC = {
    "defaults", "rw", "auto", "noauto", "nofail", "_netdev", "user", "users", "nouser", "owner",
    "noowner", "group", "nogroup", "exec", "noexec", "suid", "nosuid", "dev", "nodev", "comment",
    "atime", "noatime", "diratime", "nodiratime", "relatime", "norelatime", "strictatime",
    "nostrictatime", "lazytime", "nolazytime", "sync", "async", "dirsync", "iversion",
    "noiversion", "mand", "nomand", "silent", "loud",
}  # fmt: skip
_SPELLINGS = {"ro": "read-only"}


def mount_arguments(model: str, directory: str, options: str) -> list[str]:
    arguments = ["mount", f"--{'models-dir' if os.path.isdir(model) else 'model'}={model}"]
    for option in re.findall(r'(?:"[^"]*"|[^,])+', options):  # quotes protect commas
        name, equals, value = option.replace('"', "").partition("=")
        if name not in _GENERIC and not name.lower().startswith("x-"):
            flag = "--" + _SPELLINGS.get(name, name).replace("_", "-")
            if not any(flag in parameter.opts for parameter in mount.params):
                raise click.ClickException(f"kvfs has no option {name}: see kvfs mount --help")
            arguments.append(f"{flag}{equals}{value}")
    return [*arguments, "--", directory]


@click.command()
@click.argument("model")
@click.argument("directory")
@click.option("-o", "options", default="", help="Options of kvfs mount, like quota=20G,port=8080.")
@click.option("-f", "fake", is_flag=True, help="Do everything but mount.")
@click.option("-s", "-n", "-v", "_ignored", count=True, help="Ignored.")
def main(model: str, directory: str, options: str, fake: bool, _ignored: int) -> None:
    """Mount MODEL's prompt cache on DIRECTORY."""
    if not fake:
        kvfs(mount_arguments(model, directory, options), prog_name="kvfs")
