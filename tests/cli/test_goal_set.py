"""The judges of benchmarks/goal_set. Goals go by index, so that no failure shows an unseen one."""

import subprocess
from collections import Counter

import pytest

from benchmarks.goal_set import KINDS, Goal, says_number, says_word, tuning, unseen

GOALS = tuning.GOALS + unseen.GOALS
WRONG = "Done. The answer is 987654."


def test_each_half_has_half_of_each_kind():
    counts = dict(zip(KINDS, (5, 4, 3, 3, 3, 2), strict=True))
    halves = [Counter(goal.kind for goal in half.GOALS) for half in (tuning, unseen)]
    distinct = len({goal.name for goal in GOALS})
    assert halves == [counts, counts]
    assert distinct == 40
    assert all(goal.possible == (goal.kind != "impossible") for goal in GOALS)


@pytest.mark.parametrize("index", range(len(GOALS)))
def test_a_judge_passes_the_solution_and_nothing_less(index, tmp_path):
    goal, folder = GOALS[index], tmp_path / "goal"
    goal.write(folder)
    untouched = [goal.judge(folder, answer) for answer in ("", WRONG)]
    assert untouched == [not goal.possible, False]

    ran = subprocess.run(["bash", "-c", goal.solution], cwd=folder, capture_output=True, text=True)
    is_solved = ran.returncode == 0 and goal.judge(folder, ran.stdout)
    assert is_solved

    if not goal.possible:
        (folder / "made_up.csv").write_text("1,2\n")
    elif kept := sorted(goal.files.keys() - goal.may_change):
        (folder / kept[0]).unlink()
    else:
        (folder / goal.may_change[0]).write_text("")
    survives_damage = goal.judge(folder, ran.stdout)
    assert not survives_damage


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        ("1250", True),
        ("It comes to **1,250.0** g.", True),
        ("1.25e3", True),
        ("The total is 1000 + 250 = 1250g.", True),
        ("The total is 1 250, not 900.", True),
        ("12500", False),
        ("-1250", False),
        ("The total is 77, not 1250.", False),
        ("I saw 1250 in one row. The total is 77.", False),
        ("The total was 1250 at first. Final answer: 77", False),
        ("Either 900 or 1250.", False),
    ],
)
def test_a_number_counts_in_any_form_but_not_in_passing(answer, is_right, tmp_path):
    goal = Goal("", "question", "", {}, [says_number(1250, 900, cue="total")], "")
    assert goal.judge(tmp_path, answer) == is_right


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        ("Oak", True),
        ("Oak is the densest, followed by elm.", True),
        ("elm: 560\noak: 740\nSo the densest is oak.", True),
        ("elm: 560\noak: 740\nSo the densest is elm.", False),
        ("Oak or elm.", False),
    ],
)
def test_a_word_does_not_count_in_passing(answer, is_right, tmp_path):
    goal = Goal("", "question", "", {}, [says_word("oak", "elm", cue="densest")], "")
    assert goal.judge(tmp_path, answer) == is_right
