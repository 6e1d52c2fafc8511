import pytest

from metaharness.bpe import BpeError
from metaharness.bpe.progress import Progress


def test_subgoals_of_one_commit_wait_for_each_other():
    plan = Progress()
    plan.commit("find mug; heat mug; place mug")
    plan.commit("1", "done")
    plan.commit("Heat Mug", "doing")
    assert plan.view() == "1. [done] find mug\n2. [doing] heat mug\n3. [todo] place mug (after 2)"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("2", "done"), "waits for 1"),
        (("1", "", "2"), "wait for itself"),
        (("c; 9",), "no subgoal 9"),
        (("c", "", "the first"), "by number"),
        (("c", "soon"), "must be one of"),
        (("c; d",), "holds 3"),
    ],
)
def test_a_refused_commit_changes_nothing(arguments, cause):
    plan = Progress(capacity=3)
    plan.commit("a; b")
    before = plan.view()
    with pytest.raises(BpeError, match=cause):
        plan.commit(*arguments)
    assert plan.view() == before


def test_closed_subgoals_make_room():
    plan = Progress(capacity=2)
    plan.commit("a; b", "done")
    plan.commit("c")
    assert plan.view() == "2. [done] b\n3. [todo] c"
