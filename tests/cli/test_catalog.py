"""Which models a command line names, and with what."""

import pytest

from kvfs.cli.catalog import catalog
from kvfs.cli.commands import mount
from kvfs.cli.fstab import mount_arguments
from kvfs.errors import KvfsError


@pytest.fixture
def models(tmp_path, monkeypatch):
    """By name, given a preset's text and more arguments."""
    for name in (
        *("small.gguf", "large.gguf", "notes.txt", "mmproj-f16.gguf", "._small.gguf"),
        *("vision/q8.gguf", "vision/mmproj.gguf", "quants/q4.gguf", "quants/q8.gguf"),
        *("huge-00001-of-00002.gguf", "huge-00002-of-00002.gguf", "../extra.gguf", "../t.jinja"),
    ):
        (file := tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    monkeypatch.chdir(tmp_path / "models/vision")

    def read(preset, *arguments):
        (tmp_path / "m.ini").write_bytes(preset if isinstance(preset, bytes) else preset.encode())
        context = mount.make_context("mount", ["/mnt", *map(str, arguments)])
        return {p.name: p for p in catalog(context, tmp_path / "models", tmp_path / "m.ini")}

    return read


def test_a_directory_has_a_model_for_each_file_split_or_subdirectory(models):
    assert list(models("")) == ["huge", "large", "quants/q4", "quants/q8", "small", "vision"]


@pytest.mark.parametrize(
    ("default", "name", "count"),
    [("small", "small", 6), ("q8.gguf", "vision", 6), ("../../extra.gguf", "extra", 7)],
)
def test_the_default_is_a_name_or_a_file_and_comes_first(models, default, name, count):
    assert (next(iter(found := models("", "-m", default))), len(found)) == (name, count)


PRESET = """version = 1
[*]
c = 512  ; for all
jinja = true

[large]
  LLAMA_ARG_CTX_SIZE = 1024
  temp = 0.6
  ot = exps=CPU,attn=CPU
  ts = 3,1
  flash-attn = off
  chat-template-kwargs = {"effort": "low"}

[my model:Q8]
model = extra.gguf
chat-template-file = t.jinja
"""


@pytest.mark.parametrize("form", [PRESET, "\ufeff" + PRESET.replace("\n", "\r\n")])
def test_a_section_counts_more_than_the_common_one_and_the_command_line_most(
    models, tmp_path, form
):
    found = models(form)
    large, own = found["large"], found["my model:Q8"]
    assert [found[name].settings.ctx_size for name in ("small", "large")] == [512, 1024]
    assert (large.sampling, large.chat_template_kwargs) == ({"temperature": 0.6}, {"effort": "low"})
    assert large.settings.overrides == [("exps", "CPU"), ("attn", "CPU")]
    assert (large.settings.tensor_split, large.settings.flash_attn) == ([3, 1], False)
    assert own.settings.model == str(tmp_path / "extra.gguf")
    assert own.chat_template_file == str(tmp_path / "t.jinja")
    assert {preset.settings.ctx_size for preset in models(form, "-c", 64).values()} == {64}


def test_a_template_on_the_command_line_is_the_default_models_alone(models):
    found = models("", "-m", "small", "--chat-template-file", "../../t.jinja")
    assert [name for name, preset in found.items() if preset.chat_template_file] == ["small"]


@pytest.mark.parametrize(
    ("preset", "arguments", "cause"),
    [
        ("[small]\ncolour = red", [], r"\[small\] colour: .* choose from model, ctx-size, "),
        ("[smal]\nc = 1", [], r"\[smal\] has no file.* one of huge, large, "),
        ("[small]\nc = many", [], r"\[small\] c: 'many' is not a valid integer"),
        ("[small]\nload-mode = fast", [], "is not one of 'auto', 'none', "),
        ("[small]\ntop-p = 2", [], "top-p: top_p: .* less than or equal to 1"),
        ("[small]\nchat-template-file = absent", [], "does not exist"),
        ("[small]\n\nthreads", [], "line 3 is not like"),
        ("model = extra.gguf", [], "belongs under"),
        ("[small]".encode("utf-16"), [], "is not UTF-8"),
        ("", ["-m", "smal"], "no model smal: give a file, or one of huge, large, "),
        ("[extra]\nmodel = models/small.gguf", ["-m", "../../extra.gguf"], "both named extra"),
    ],
)
def test_a_mistake_is_named_with_what_would_do(models, preset, arguments, cause):
    with pytest.raises(KvfsError, match=cause):
        models(preset, *arguments)


def test_fstab_takes_a_directory_and_options_with_commas(tmp_path):
    options = 'n-cpu-moe=2,override-tensor="a=CPU,b=CPU",tensor_split=3/1,load-mode=mmap+mlock'
    given = mount.make_context("mount", mount_arguments(str(tmp_path), "/mnt", options)[1:]).params
    names = "models_dir", "n_cpu_moe", "override_tensor", "tensor_split", "load_mode"
    values = [str(tmp_path), 2, ("a=CPU,b=CPU",), [3, 1], "mmap+mlock"]
    assert [given[name] for name in names] == values


def test_llama_cpps_words_for_a_default_are_understood(models):
    small = models("[small]\nt = -1\nLLAMA_ARG_N_PARALLEL = -1\nfa = auto\nseed = -1")["small"]
    assert (small.settings, small.sampling) == (models("")["small"].settings, {"seed": None})
