from hypothesis import given
from hypothesis import strategies as st

from kvfs.runner.plan import Plan, Resident, plan_reuse

lengths = st.integers(0, 2000)
residents = st.lists(st.tuples(st.integers(1, 2000), st.booleans()), max_size=4).map(
    lambda found: [Resident(number, *fields) for number, fields in enumerate(found)]
)


def test_only_what_no_resident_has_is_read():
    assert plan_reuse(3000, [Resident(2, 1100, False)], 2900, None) == Plan(
        2, 1024, 2900, False, 2900
    )


def test_a_live_sequence_needs_no_checkpoint():
    assert plan_reuse(900, [Resident(1, 700, True)], 700, {696}) == Plan(1, 700, 700, False, 700)
    assert plan_reuse(900, [Resident(1, 700, False)], 700, {696}) == Plan(1, 696, 696, True, 700)


@given(lengths, residents, lengths, st.none() | st.sets(st.integers(1, 2000)))
def test_a_plan_resumes_at_the_latest_state_that_exists(limit, residents, stored, checkpoints):
    plan = plan_reuse(limit, residents, stored, checkpoints)
    reach = min(max([stored, *(resident.shared for resident in residents)]), limit)
    possible = [reach]
    if checkpoints is not None:
        live = {resident.shared for resident in residents if resident.live}
        possible = [position for position in {0, *checkpoints, *live} if position <= reach]
    assert plan.resume == max(possible)
    assert plan.kept <= (0 if plan.donor is None else residents[plan.donor].shared)
    assert plan.kept == plan.resume or (plan.kept % 256 == 0 and plan.resume <= stored)
