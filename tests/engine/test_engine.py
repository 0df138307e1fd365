from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import model_path
from kvfs.engine.profile import Profile
from kvfs.engine.settings import Mode, Settings
from kvfs.engine.weights import split_names
from tests.support.engines import started

FRAGMENTS = ["<|im_start|>", "<|im_end|>", "<|im_", " ", "\n", "Hello", " wörld", "12", "\0", "世"]


@pytest.fixture(scope="module")
def vocabulary():
    with closing(Profile("smollm2", Settings(str(model_path("smollm2"))), {})) as profile:
        yield profile.vocabulary


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_tokenizing_by_segments_equals_llama_cpps_own(vocabulary, cold, text):
    assert vocabulary.tokenize(text).tolist() == cold("smollm2").tokenize(text)


def test_the_fallback_model_really_aborts_when_it_is_chunked(tmp_path):
    with started("tiny-indexed", tmp_path) as engine:
        assert (engine.layout.mode, engine.starts) == (Mode.WHOLE, 2)


def test_any_part_of_a_split_model_names_them_all():
    parts = ["d/m-00001-of-00002.gguf", "d/m-00002-of-00002.gguf"]
    assert split_names(parts[1]) == parts
    assert split_names("m.gguf") == ["m.gguf"]
