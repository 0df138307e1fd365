from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from kvfs.runner.checkpoints import MARGIN, OPENING_SPAN, branch_point, place, thin, through_opening


def prefill(stored, old_length, length, anchors=()):
    resume = max((position for position in stored if position <= old_length), default=0)
    return place(stored, resume, length, length - MARGIN, anchors)


def assert_edits_are_bounded(keep, length):
    """The worst edit in each gap is just before the checkpoint that ends it."""
    for lower, upper in pairwise([0, *sorted(keep), length + 1]):
        edit = upper - 1
        assert edit - lower <= (length - edit) + 256


@given(st.integers(5, 200_000))
def test_a_cold_prefill_bounds_every_edit_and_keeps_all_that_it_writes(length):
    placement = prefill(set(), 0, length)
    assert_edits_are_bounded(placement.keep, length)
    assert placement.write == sorted(placement.keep)
    assert placement.write[-1] == length - MARGIN
    assert len(placement.keep) <= 10


@settings(max_examples=300)
@given(st.integers(5, 15_000), st.lists(st.integers(1, 3000), max_size=200), st.randoms())
def test_growth_keeps_the_bounds_whatever_the_branch_points(length, turns, rng):
    stored, anchors = prefill(set(), 0, length).keep, []
    for turn in turns:
        if length + turn > 37_000:
            break
        anchors.insert(0, rng.choice(sorted(stored)))
        placement = prefill(stored, length, length + turn, anchors)
        stored, length = placement.keep, length + turn
        assert_edits_are_bounded(stored, length)
        assert len(stored) <= 24
        assert turn > 256 or len(placement.write) <= 2


@given(st.integers(20, 3000), st.integers(1, 700))
def test_an_opening_survives_growth_to_60000_tokens(turn, last_line):
    length = first = 15_000
    stored = prefill(set(), 0, length).keep
    opening = sorted(position for position in stored if position >= length - OPENING_SPAN)
    while length < 60_000:
        stored, length = prefill(stored, length, length + turn, opening).keep, length + turn
    parting = first - last_line
    assert parting - max(position for position in stored if position <= parting) <= 512


@given(st.integers(10, 5000), st.sets(st.integers(1, 5000)))
def test_a_branch_point_is_within_8_tokens_of_the_parting(parting, existing):
    assert 0 <= parting - branch_point(parting, existing) <= 8


def test_thinning_drops_what_the_bound_does_not_need():
    assert thin(range(100, 1001, 100), 1000, [1000]) == {1000, 800, 400}
    assert thin(range(100, 1001, 100), 1000, [1000, 900]) == {1000, 900, 600}


def test_whole_sequence_checkpoints_have_no_ladder():
    assert place({100, 2996}, 2996, 9000, 8996, [100], laddered=False) == ({100, 8996}, [8996])


@given(st.integers(100, 150_000), st.lists(st.integers(1, 5000), max_size=40))
def test_gaps_in_an_opening_stay_narrow_as_it_grows_and_cost_at_most_8_checkpoints(opening, turns):
    stored, length = set(), 0
    for turn in opening, *turns:
        anchors = through_opening(opening, stored, max(stored, default=0))
        stored, length = prefill(stored, length, length + turn, anchors).keep, length + turn
        gaps = pairwise([0, *sorted(at for at in stored if at < opening), opening])
        assert max(upper - lower for lower, upper in gaps) <= max(2048, opening // 8)
        assert len(anchors) <= 8
