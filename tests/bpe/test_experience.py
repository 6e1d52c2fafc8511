import json

import pytest

from metaharness.bpe import BpeError
from metaharness.bpe.consolidation import consolidate
from metaharness.bpe.experience import Bank
from metaharness.environments import load_tasks

TYPES = sorted({task.group for task in load_tasks("household").tasks})


def edited(bank, *edits, capacity=80):
    return consolidate(
        bank, f"```json\n{json.dumps({'edits': edits})}\n```", TYPES, ["t"], capacity
    )


def add(text, category="general", **more):
    return {"op": "add", "category": category, "text": text, **more}


def texts(lessons):
    return [lesson.text for lesson in lessons]


def test_recall_gives_the_top_three_of_each_category():
    bank = edited(
        Bank(),
        *(add(f"mug {n}") for n in range(4)),
        add("hot mugs"),
        add("a mug on a shelf", "search"),
        add("a thing unrelated", "mistake"),
    )
    assert texts(bank.recall("a hot mug")) == ["hot mugs", "mug 0", "mug 1", "a mug on a shelf"]


def test_each_of_the_six_task_types_recalls_its_own_skills():
    bank = edited(Bank(), *(add(f"skill {kind}", "task", task_type=kind) for kind in TYPES))
    assert len(TYPES) == 6
    for kind in TYPES:
        assert (
            texts(bank.recall("skill", kind)) == texts(bank.recall("?", kind)) == [f"skill {kind}"]
        )


def test_recall_reads_chinese():
    bank = edited(Bank(), add("盗窃罪要看金额", "search"), add("诈骗罪要看欺骗", "search"))
    assert texts(bank.recall("他盗窃了")) == ["盗窃罪要看金额"]


def test_update_merge_and_retire_spare_what_is_in_use():
    bank = edited(Bank(), *map(add, "abcde")).used([1, 2, 2, 4, 4, 4])
    bank = edited(
        bank,
        {"op": "merge", "ids": [1, 2], "text": "ab"},
        {"op": "update", "id": 3, "text": "C"},
        {"op": "retire", "id": 4},
        {"op": "retire", "id": 5},
    )
    assert [(each.text, each.uses) for each in bank.lessons] == [("ab", 3), ("C", 0), ("d", 3)]


def test_a_full_category_evicts_its_least_used():
    bank = edited(Bank(), add("a"), add("b"), add("x", "search")).used([1])
    assert texts(edited(bank, add("c"), capacity=2).lessons) == ["a", "x", "c"]


@pytest.mark.parametrize(
    "edit",
    [
        add("x", "tips"),
        add("x", task_type="juggling"),
        add(" "),
        {"op": "retire", "id": 7},
        {"op": "?"},
    ],
)
def test_one_bad_edit_refuses_them_all(edit):
    with pytest.raises(BpeError):
        edited(Bank(), add("fine"), edit)


def test_a_general_skill_needs_no_shared_word():
    assert texts(edited(Bank(), add("Open surfaces first.")).recall("mug")) == [
        "Open surfaces first."
    ]
