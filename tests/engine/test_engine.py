import signal
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import model_path
from kvfs.engine.batch import padding
from kvfs.engine.model import Model
from kvfs.engine.settings import Settings
from kvfs.engine.weights import split_names

FRAGMENTS = ["<|im_start|>", "<|im_end|>", "<|im_", " ", "\n", "Hello", " wörld", "12", "\0", "世"]


@pytest.fixture(scope="module")
def vocabulary():
    with closing(Model(Settings(str(model_path("smollm2"))))) as model:
        yield model.vocabulary


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_tokenizing_by_segments_equals_llama_cpps_own(vocabulary, cold, text):
    assert vocabulary.tokenize(text).tolist() == cold("smollm2").tokenize(text)


def test_the_fallback_model_really_aborts_when_it_is_chunked():
    settings = f'{{"model": "{model_path("tiny-indexed")}", "ctx_size": 512}}'
    command = [sys.executable, "-m", "kvfs.engine.probe", "chunks+checkpoints"]
    child = subprocess.run(command, input=settings, capture_output=True, text=True)
    assert child.returncode == -signal.SIGABRT


def test_a_batch_is_padded_only_where_attention_outweighs_the_extra_tokens():
    assert [padding(count, 1.3) for count in (8, 40, 63, 64, 100)] == [0, 24, 1, 0, 0]
    assert padding(40, 0.05) == 0


def test_any_part_of_a_split_model_names_them_all():
    parts = ["d/m-00001-of-00002.gguf", "d/m-00002-of-00002.gguf"]
    assert split_names(parts[1]) == parts
    assert split_names("m.gguf") == ["m.gguf"]
