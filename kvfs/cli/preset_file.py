"""Reading --models-preset, an INI file in llama-server's form."""

import configparser
import os
from pathlib import Path
from typing import Any

import click

from kvfs.cli.options import OWN_OPTIONS, TEMPLATE
from kvfs.engine.settings import Settings
from kvfs.errors import BadInput, CannotStart, describe
from kvfs.inputs import check, read_json, read_text
from kvfs.options import Options

_EVERY_MODEL = "*"
_SAMPLING = (
    "max_tokens", "temperature", "top_k", "top_p", "min_p", "seed",
    "presence_penalty", "frequency_penalty", "repeat_penalty", "chat_template_kwargs",
)  # fmt: skip
_SPELLINGS = {
    "m": "model", "c": "ctx_size", "t": "threads", "np": "parallel", "fa": "flash_attn",
    "ngl": "n_gpu_layers", "gpu_layers": "n_gpu_layers", "ncmoe": "n_cpu_moe",
    "ot": "override_tensor", "ts": "tensor_split", "lm": "load_mode", "ctk": "cache_type_k",
    "ctv": "cache_type_v", "temp": "temperature", "n": "max_tokens", "n_predict": "max_tokens",
    "n_parallel": "parallel", "predict": "max_tokens",
}  # fmt: skip
# llama.cpp's ways to write a value, with ours.
_VALUES = {
    "flash_attn": dict.fromkeys(("auto", "true", "1"), "on") | dict.fromkeys(("false", "0"), "off"),
    "max_tokens": {"-1": str(2**31 - 1)},
    "parallel": {"-1": str(Settings.parallel)},
    "top_k": {"-1": "0"},
}
_NEEDLESS = "version", "jinja"  # there is one form, and kvfs always runs the template

Values = dict[str, Any]


def read_presets(file: Path, context: click.Context) -> tuple[Values, dict[str, Values]]:
    """The values for every model, and each one's own, by the names of options."""
    parser = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=(";", "#"), default_section="", strict=False
    )
    lines = read_text(file.read_bytes(), str(file)).splitlines()
    try:  # without indents, which would join lines
        parser.read_file([f"[{_EVERY_MODEL}]", *map(str.strip, lines)])
    except configparser.ParsingError as error:
        line = error.errors[0][0] - 1
        raise CannotStart(f"{file}: line {line} is not like [MODEL] or KEY = VALUE") from None
    sections: dict[str, Values] = {}
    for name in parser.sections():
        values = sections.setdefault(name.strip(), {})
        for key, text in parser.items(name):
            option = key.removeprefix("llama_arg_").lstrip("-").replace("-", "_")
            try:
                if (option := _SPELLINGS.get(option, option)) not in _NEEDLESS:
                    values[option] = _value(option, text, file.parent, context)
            except (BadInput, click.BadParameter) as error:
                raise CannotStart(f"{file}: [{name}] {key}: {describe(error)}") from None
    if "model" in (common := sections.pop(_EVERY_MODEL)):
        raise CannotStart(f"{file}: the key model belongs under a model's [NAME]")
    return common, sections


def _value(option: str, text: str, directory: Path, context: click.Context) -> Any:
    if option in ("threads", "seed") and text == "-1":
        return None
    text = _VALUES.get(option, {}).get(text, text)
    if option in _SAMPLING:
        given = {option: read_json(text, "it") if option == "chat_template_kwargs" else text}
        return getattr(check(Options, given, ""), option)
    if option not in OWN_OPTIONS:
        keys = ", ".join(name.replace("_", "-") for name in (*OWN_OPTIONS, *_SAMPLING))
        raise BadInput(f"there is no such key: choose from {keys}")
    if option in ("model", TEMPLATE) and not text.startswith("hf:"):
        text = str(directory / os.path.expanduser(text))
    parameter = next(p for p in context.command.params if p.name == option)
    return parameter.type_cast_value(context, [text] if parameter.multiple else text)
