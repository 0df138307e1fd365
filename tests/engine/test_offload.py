"""What goes to a GPU, tested without one."""

import logging
import random
from unittest.mock import patch

import pytest

from harness import model_path
from kvfs.engine.native.ggml import tensor_sizes
from kvfs.engine.native.worker import Worker
from kvfs.engine.offload import Survey, layer_counts, layer_sizes
from kvfs.engine.settings import Settings
from kvfs.errors import CannotStart
from kvfs.sizes import GIB
from tests.support.engines import InThisProcess, started

PLAIN = Settings("model")
TENSORS = {"token_embd.weight": GIB} | {
    f"blk.{layer}.{name}.weight": size
    for layer in range(12)
    for name, size in (("attn_q", GIB // 4), ("ffn_up_exps", 3 * GIB // 4))
}


def counts(free, context=0, **settings):
    survey = Survey([int(gib * GIB) for gib in free], TENSORS)
    return layer_counts(survey, Settings("model", **settings), context * GIB)


def test_all_layers_are_tried_if_they_can_fit_and_otherwise_as_many_as_leave_a_margin():
    assert counts([24]) == [13, 0]
    assert counts([13.2]) == [13, 12, 11, 9, 0]
    assert counts([8]) == [7, 6, 4, 0]
    assert counts([0.5]) == counts([0]) == [0]


def test_the_context_takes_room_from_the_layers():
    assert counts([16])[0] == 13
    assert counts([16], context=12)[0] == 8


def test_tensors_that_are_kept_on_the_cpu_take_none():
    assert counts([6], n_cpu_moe=12)[0] == counts([6], override_tensor=["exps=CPU"])[0] == 13
    sizes = layer_sizes(Survey([], TENSORS), Settings("model", n_cpu_moe=2), 0)
    assert sizes == [GIB // 4] * 2 + [GIB] * 11


def test_each_gpu_must_hold_its_own_share():
    assert counts([10, 5])[0] == 13
    assert counts([10, 5], tensor_split=[1, 1])[0] == 9
    assert counts([10, 5], tensor_split=[1])[0] == 9


@pytest.mark.parametrize("seed", range(20))
def test_a_count_that_is_not_all_fits_and_one_more_would_not(seed):
    rng = random.Random(seed)
    tensors = {f"blk.{n}.weight": rng.randrange(GIB) for n in range(rng.randint(20, 80))}
    survey = Survey([rng.randrange(GIB, 5 * GIB)], tensors | {"output.weight": GIB // 8})
    sizes, first = layer_sizes(survey, PLAIN, GIB)[::-1], layer_counts(survey, PLAIN, GIB)[0]
    assert sum(sizes[:first]) <= survey.free[0] - GIB < sum(sizes[: first + 1])


def test_the_engine_takes_fewer_layers_until_it_has_room_and_says_so(tmp_path, caplog):
    tried, really_open = [], Worker.open

    def open_in_little_memory(worker, mode):
        tried.append(worker._model.settings.n_gpu_layers)
        if tried[-1] > 6:
            raise CannotStart("out of memory")
        really_open(worker, mode)

    with (
        patch("kvfs.engine.engine.Child", InThisProcess),
        patch("kvfs.engine.native.worker.free_gpu_bytes", lambda: [int(8.5 * GIB)]),
        patch("kvfs.engine.native.worker.tensor_sizes", lambda files: TENSORS),
        patch.object(Worker, "open", open_in_little_memory),
    ):
        with started("tiny-dense", tmp_path) as engine:
            assert (tried, engine.notice) == ([7, 6], "6 of its 13 layers fit the GPU")
        with pytest.raises(CannotStart), started("tiny-dense", tmp_path, n_gpu_layers=9):
            pass
    assert tried == [7, 6, 9]
    assert caplog.record_tuples == [("root", logging.WARNING, f"tiny-dense: {engine.notice}")]


def test_the_sizes_of_a_real_models_layers_add_up_to_its_file():
    file = model_path("smollm2")
    sizes = layer_sizes(Survey([], tensor_sizes([file])), PLAIN, 0)
    assert (len(sizes), len(set(sizes[:-1]))) == (31, 1)
    assert 0.98 * file.stat().st_size < sum(sizes) < file.stat().st_size
