from tests.support import text


def test_the_oracle_takes_only_the_whole_answer_to_the_same_prompt(cold):
    oracle = cold("tiny-dense")
    longer = oracle.answer(text(300), 33)
    answer = longer[:32]
    assert oracle.agrees(text(300), answer, 32)
    for wrong in "", answer[:1], answer[:31], longer, answer[1:] + answer[0]:
        assert not oracle.agrees(text(300), wrong, 32)
    assert not oracle.agrees(text(300, 1), answer, 32)
