"""The models that -m, --models-dir and --models-preset name together."""

import os
import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from kvfs.cli.hub import local_model
from kvfs.cli.options import OWN_OPTIONS, TEMPLATE
from kvfs.engine.settings import Settings
from kvfs.errors import CannotStart
from kvfs.models.preset import Preset

_PART = re.compile(r"-(\d{5})-of-\d{5}$")
# Files that are no model by themselves.
_COMPANION = re.compile(r"^\.|mmproj|^(mtp|dspark|dflash)-")

Values = dict[str, Any]


def catalog(context: click.Context, directory: str | None, preset_file: str | None) -> list[Preset]:
    """The default first. The command line counts most, then a model's section, then [*]."""
    flags = {name: context.params[name] for name in OWN_OPTIONS}
    default, source = flags.pop("model"), context.get_parameter_source
    given = {name: flags[name] for name in flags if source(name) != ParameterSource.DEFAULT}
    found = _found_in(Path(directory)) if directory else ()
    models: dict[str, Values] = {name: {"model": str(path)} for name, path in found}
    if preset_file:
        from kvfs.cli.preset_file import read_presets

        common, sections = read_presets(Path(preset_file), context)
        flags |= common
        models |= {name: models.get(name, {}) | values for name, values in sections.items()}
    if default:
        name = _enter_default(default, models)
        models = {name: models.pop(name) | given} | models
        if given.pop(TEMPLATE, None):  # it was written for that one model
            flags[TEMPLATE] = common.get(TEMPLATE) if preset_file else None
    if not models:
        raise CannotStart("there is no model: give -m a GGUF file, or --models-dir some")
    if stray := [name for name, values in models.items() if "model" not in values]:
        known = ", ".join(name for name in models if name not in stray)
        raise CannotStart(
            f"{preset_file}: [{stray[0]}] has no file: give it a key model"
            + (f", or name it one of {known}" if known else "")
        )
    return [_preset(name, flags | values | given) for name, values in models.items()]


def _found_in(directory: Path) -> Iterator[tuple[str, Path]]:
    """A subdirectory gives its name to its only model."""
    for entry in sorted(directory.iterdir()):
        files = [*filter(_is_model, sorted(entry.glob("*")) if entry.is_dir() else [entry])]
        for file in files:
            name = _PART.sub("", file.stem)
            if entry.is_dir():
                name = entry.name if len(files) == 1 else f"{entry.name}/{name}"
            yield os.fsencode(name).decode(errors="replace"), file


def _is_model(file: Path) -> bool:
    part = _PART.search(file.stem)
    first = part is None or int(part[1]) == 1
    return file.suffix == ".gguf" and first and not _COMPANION.search(file.name)


def _enter_default(default: str, models: dict[str, Values]) -> str:
    """Returns its name. It may be one of the others, by that or by its file."""
    if default in models and not os.path.isfile(default):
        return default
    file = local_model(default)
    name, real = Path(file).stem, os.path.realpath(file)
    if name in models:
        models[name].setdefault("model", file)
    same = [n for n, values in models.items() if os.path.realpath(values.get("model", "")) == real]
    if same:
        return name if name in same else same[0]
    if models and not os.path.exists(file):
        raise CannotStart(
            f"there is no model {default}: give a file, or one of {', '.join(models)}"
        )
    if name in models:
        raise CannotStart(f"{file} and {models[name]['model']} are both named {name}: rename one")
    models[name] = {"model": file}
    return name


def _preset(name: str, values: Values) -> Preset:
    values["model"] = os.path.abspath(local_model(values["model"]))
    values["flash_attn"] = values["flash_attn"] == "on"
    settings = Settings(**{field.name: values.pop(field.name) for field in fields(Settings)})
    template, variables = values.pop(TEMPLATE), values.pop("chat_template_kwargs", {})
    return Preset(name, settings, template, variables, sampling=values)
