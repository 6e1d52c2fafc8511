"""The decisions alone, on results that the tests make up."""

import math

import numpy as np
import pytest
from scipy import optimize, special, stats

from benchmarks.search_problems import PROBLEMS
from benchmarks.search_tools import Trial, ours, released, theirs
from metaharness.search import ratings
from metaharness.search.board import Scored, Slot
from metaharness.search.objective import Standing, choose, frontier
from metaharness.search.pacing import Purse, allowance
from metaharness.search.racing import Race, Racing, leaders

RISK = 0.35


class Field:
    """A candidate is a function from (task number, repeat) to its score."""

    def __init__(self, baseline, tasks=200, risk=RISK, margin=None, price=65, budget=math.inf):
        self.racing = Racing([Slot(str(n), 0) for n in range(tasks)], risk, margin)
        self.board, self.price, self.budget = self.racing.board, price, budget
        self.players, self.heats = [(baseline, 100)], []
        self.play(self.racing.race([0], self.purse))

    def purse(self):
        left = self.budget - self.board.played - self.price * (len(self.players) - 1)
        return Purse(self.price, self.price, left, 100 if self.budget < math.inf else 0)

    def play(self, heats):
        for number, slots in heats:
            self.heats.append((number, slots))
            score, tokens = self.players[number]
            results = {s: Scored(min(score(int(s.task), s.repeat), 1), 0, tokens) for s in slots}
            self.board.record(number, results)

    def race(self, *scores, tokens=100):
        numbers = range(len(self.players), len(self.players) + len(scores))
        for number, score in zip(numbers, scores, strict=True):
            self.players.append((score, tokens))
            self.board.enter(number, self.racing.favourite)
        self.play(self.racing.race(numbers, self.purse))
        return self.racing.races[numbers[-1]]

    def finish(self):
        self.play(self.racing.finish(self.purse))
        return self.racing.favourite


def noisy(chance, seed):
    draws = np.random.default_rng(seed)
    return lambda task, repeat: draws.random() < chance


def even(task, repeat):
    return task % 2 == 0


def always(task, repeat):
    return True


def never(task, repeat):
    return False


def test_a_hopeless_candidate_soon_stops():
    race = Field(even).race(never)
    assert (race.outcome, race.better) == ("stopped", 0) and race.episodes <= 24


def test_a_clear_lead_wins_before_dev_ends_and_the_final_plays_the_rest():
    field = Field(even)
    race = field.race(always)
    assert (race.outcome, field.racing.leader) == ("won", 1) and race.episodes <= 24
    assert (field.finish(), len(field.board.results[1])) == (1, 200)


def test_a_stopped_candidate_comes_back_in_the_final():
    luck = iter([0] * 3 + [1, 0] * 100)  # it is truly better, and has a bad start
    field = Field(even, price=0)
    field.racing.risk = 0.5
    late = field.race(lambda task, _: next(luck, 1) if len(field.players) == 2 else task % 4 < 3)
    field.race(never)
    assert (late.outcome, field.finish(), field.racing.races[1].outcome) == ("stopped", 1, "won")


def test_a_leader_whose_luck_ends_falls_back():
    luck = iter([1] * 16)
    field = Field(even)
    assert field.race(lambda task, _: next(luck, task % 4 == 0)).outcome == "won"
    field.race(never)
    assert (field.finish(), field.racing.races[1].outcome) == (0, "faded")
    assert leaders(field.racing.races) == [0]


def test_a_lead_that_new_seeds_do_not_repeat_is_lost():
    field = Field(even, tasks=8)
    field.race(lambda task, repeat: task % 2 == 0 or task == 1 if repeat == 0 else task == 0)
    assert field.finish() == 0 and len(field.board.results[1]) > 8


def test_repeats_end_once_they_are_seen_to_tell_nothing():
    def played(baseline, challenger):
        field = Field(baseline, tasks=20, price=10_000)
        field.race(challenger)
        field.finish()
        return field.board.played

    assert played(even, lambda task, _: task % 2) <= 120 < played(noisy(0.5, 1), noisy(0.5, 2))


def test_dear_proposals_are_measured_for_longer():
    def each(price):
        field = Field(noisy(0.5, 0), price=price, budget=200 + 10 * (price + 30))
        for seed in range(1, 6):
            field.race(noisy(0.5, seed))
        return (field.board.played - 200) / 5

    assert each(300) > 2 * each(5)


@pytest.mark.parametrize(("budget", "most"), [(math.inf, allowance(200, 100, 4)), (900, 900 - 260)])
def test_close_candidates_use_their_allowance_or_the_budget_and_no_more(budget, most):
    field = Field(noisy(0.5, 0), budget=budget)
    for seed in range(1, 5):
        field.race(noisy(0.5, seed))
    assert not field.board.left[field.finish()]
    assert 0.7 * most < field.board.played <= most


def test_with_no_risk_everyone_plays_all_of_dev_once():
    field = Field(even, risk=0)
    assert [field.race(each).episodes for each in (never, always)] == [200, 200]
    assert (field.finish(), len(field.heats)) == (2, 3)


def test_tasks_that_have_told_candidates_apart_come_first():
    chance = np.random.default_rng(0)

    def some(task, repeat):  # a fifth of the tasks are coin flips, and the rest never vary
        return chance.random() < 0.5 if task % 5 == 4 else task % 2

    field = Field(some, risk=0)
    for _ in range(8):
        field.race(some)
    field.racing.risk, field.heats = RISK, []
    field.race(never)
    assert sum(int(slot.task) % 5 == 4 for slot in field.heats[0][1]) >= 6


def test_a_cure_for_tasks_that_nobody_solved_is_found():
    field = Field(lambda task, _: task % 10)
    for _ in range(5):
        field.race(lambda task, _: task % 10 and task % 7)
    field.race(always, tokens=200)
    assert field.finish() == 6


@pytest.mark.parametrize(("tokens", "winner"), [(99, 1), (100, 0), (101, 0)])
def test_a_candidate_with_no_effect_wins_only_if_it_is_cheaper(tokens, winner):
    field = Field(even)
    field.race(even, tokens=tokens)
    assert field.finish() == winner and field.board.played <= 400


def test_after_a_leap_a_regression_is_still_stopped_early():
    field = Field(never)
    field.race(lambda task, _: task % 10)
    race = field.race(lambda task, _: task % 10 > 4)
    assert (race.outcome, field.finish()) == ("stopped", 1) and race.episodes <= 54


def test_a_small_graded_gain_wins():
    field = Field(lambda task, _: 0.5)
    field.race(lambda task, _: 0.51 + 0.001 * (task % 3))
    assert field.finish() == 1


def test_of_two_gains_in_a_round_the_larger_leads():
    field = Field(never)
    race = field.race(even, always)
    assert (field.racing.races[1].rival, race.outcome, race.rival) == (2, "won", 0)


def test_under_a_margin_a_cheaper_candidate_plays_on_and_losses_do_not_add_up():
    field = Field(always, margin=0.06)
    assert field.race(lambda task, _: task % 25 != 24, tokens=50).outcome == "cheaper"
    field.race(lambda task, _: task % 25 < 23, tokens=20)
    assert (field.racing.leader, field.racing.favourite, field.finish()) == (0, 1, 1)


def test_a_leader_that_is_withdrawn_gives_way():
    field = Field(even)
    field.race(always)
    field.racing.withdrawn.add(1)
    assert field.race(always).rival == 0
    assert leaders(field.racing.races) == [0, 2]


def test_the_frontier_and_the_choice():
    standings = [
        Standing(0, 0.5, 0.01, 100),
        Standing(1, 0.8, 0.05, 500),
        Standing(2, 0.79, 0.02, 600),  # cheaper in dollars only
        Standing(3, 0.79, 0.06, 600),
        Standing(4, 0.5, 0.01, 100),
    ]
    assert [each.number for each in frontier(standings)] == [1, 2, 0]
    assert [choose(standings, margin).number for margin in (None, 0.01, 0.3)] == [1, 2, 0]


def test_the_ratings_are_the_mode_of_an_independently_written_posterior(monkeypatch):
    monkeypatch.setattr(ratings, "TOLERANCE", 1e-8)
    scores = np.random.default_rng(0).random((3, 12)) < [[0.3], [0.8], [0.6]]
    fitted = ratings.Ratings(12)
    fitted.enter(1, 0)
    fitted.enter(2, 1)
    for number, row in enumerate(scores):
        fitted.add(number, enumerate(row))

    def minus_log_posterior(values):
        drift, skill, ease = values[0], values[1:4], values[4:]
        return -(
            stats.bernoulli.logpmf(scores, special.expit(skill[:, None] + ease)).sum()
            + stats.t(ratings.DEGREES, drift, ratings.SPREAD).logpdf(np.diff(skill)).sum()
            + stats.norm.logpdf(drift, ratings.DRIFT, ratings.DRIFT_SPREAD)
            + stats.norm.logpdf(skill[0], 0, ratings.BASELINE_SPREAD)
            + stats.norm.logpdf(ease, 0, ratings.EASE_SPREAD).sum()
        )

    mode = optimize.minimize(minus_log_posterior, np.zeros(16)).x
    assert [*map(fitted.skill, range(3))] == pytest.approx(mode[1:4], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("tool", [ours, released, theirs])
def test_the_simulation_is_seeded_and_holds_each_tool_to_the_budget(tool):
    first, second = (Trial(PROBLEMS["drift"](1), 65, 100, budget=1500) for _ in range(2))
    tool(first), tool(second)
    assert (first.spent, first.gain) == (second.spent, second.gain)
    assert 1200 < first.spent <= 1500 + (tool is theirs) * (65 + 6 + 200)


@pytest.mark.parametrize("seed", range(5))
def test_an_edit_that_changes_nothing_never_wins_the_final(seed):
    draws = np.random.default_rng(seed).random((3, 40)).tolist()
    field = Field(lambda task, repeat: draws[0][task] < 0.3, tasks=40, price=0)
    for _ in range(2):
        field.race(lambda task, repeat: draws[1][task] < 0.9)
    field.race(lambda task, repeat: draws[2][task] < 0.6)
    assert field.finish() == 1


def test_a_win_on_cost_is_told_as_one():
    field = Field(even, tasks=40)
    race = field.race(even, tokens=88)
    assert race.label == "won on cost"
    assert race.told == (
        "took the lead from candidate 0 on cost (the same score on 40 episodes, for 12% less)"
    )
    assert Race(2, "won", 40, 0, 0).told.endswith("2 on cost (the same score on 40 episodes)")
    assert Race(2, "won", 40, 3, 1).told.endswith("2 (better on 3 of 40 episodes, worse on 1)")
