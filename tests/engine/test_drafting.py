import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvfs.engine.costs import SIZES, Costs
from kvfs.engine.drafting import LONGEST_MATCH, Drafter, longest_match
from kvfs.engine.settings import Layout, Mode
from kvfs.tokens import as_tokens
from tests.support.engines import CHEAP_BATCHES

# Milliseconds, about as SmolLM2 has them on a processor.
PROCESSOR = Costs(
    [*SIZES],
    [9, 23, 35, 47, 67, 110, 198],
    [n / 4096 for n in (22, 33, 58, 100, 200, 400, 330)],
    0.7,
)
SURE, DOUBTFUL = np.full(63, 0.99), np.full(63, 0.6)


def match_length(tokens, end):
    length = 0
    while length < min(end, LONGEST_MATCH) and tokens[end - length - 1] == tokens[-length - 1]:
        length += 1
    return length


@given(st.lists(st.integers(0, 2), max_size=120), st.integers(0, 120))
def test_the_match_is_the_longest_however_the_tokens_came(tokens, cut):
    longest = max((match_length(tokens, end) for end in range(len(tokens))), default=0)
    match = longest_match(as_tokens(tokens))
    assert (match.length if match else 0) == (longest if longest > 1 else 0)
    drafter = Drafter(as_tokens(tokens[:cut]))
    for token in tokens[cut:]:
        drafter.add(token)
    guesses = {tokens[end] for end in range(len(tokens)) if match_length(tokens, end) == longest}
    guess = drafter.guess(5)
    assert guess[0][0] in guesses if match else guess is None


def test_a_long_copy_is_found_among_many_short_ones():
    tokens = as_tokens([*range(10, 40), 1, 2, 3, *[1, 2, 4] * 5000, *range(10, 40), 1, 2])
    assert Drafter(tokens).guess(3)[0].tolist() == [3, 1, 2]


def test_drafts_stop_where_guesses_keep_failing():
    def length():
        return CHEAP_BATCHES.draft_length(drafter.guess(63)[1], 100, 1)

    drafter = Drafter(as_tokens([1, 2, 3, 4, 100, 1, 2, 3, 4]))
    assert length() > 2
    for other in range(101, 2000):
        for token in other, 1, 2, 3, 4:
            drafter.add(token)
    assert length() == 0


def test_a_drafts_length_follows_the_costs():
    assert [PROCESSOR.draft_length(chances, 4000, 1) for chances in (SURE, DOUBTFUL)] == [63, 0]
    assert 0 < CHEAP_BATCHES.draft_length(DOUBTFUL, 4000, 1) < 16
    assert CHEAP_BATCHES.draft_length(DOUBTFUL, 4000, 4) == 0
    assert PROCESSOR.draft_length(SURE[:0], 4000, 1) == 0


def test_a_batch_is_padded_only_where_attention_outweighs_the_extra_tokens():
    assert [PROCESSOR.padding(count, 4000) for count in (8, 40, 63, 64, 100)] == [0, 24, 1, 0, 0]
    assert PROCESSOR.padding(34, 0) == CHEAP_BATCHES.padding(40, 4000) == 0


def test_snapshots_of_recurrent_state_take_at_most_a_gibibyte():
    layouts = (Layout(Mode.CHECKPOINTS, checkpoint_bytes=(mib << 20, 0)) for mib in (1, 50, 200))
    assert [layout.snapshots(4) for layout in layouts] == [7, 2, 0]


def test_answers_share_a_step_unless_that_is_slower():
    assert [PROCESSOR.is_worth_sharing(count) for count in (1, 2, 4, 8)] == [
        True,
        False,
        True,
        True,
    ]
