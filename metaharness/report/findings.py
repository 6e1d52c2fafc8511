"""What a search or a trial found, in the words that the terminal, Markdown and the viewer show."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import msgspec

from metaharness.report import figures, grid
from metaharness.run.cells import GridResult
from metaharness.run.gating import LEEWAY, Decision, is_within
from metaharness.run.statistics import Gain
from metaharness.search.records import Candidate, SearchResult, best_of

Json = dict[str, Any]

ENDED = "complete", "exhausted"  # a search that has no more to do
HOW_TO_GO_ON = {"complete": "raise `--max-repeats`", "budget": "raise the budget"}


@dataclass
class Findings:
    """Only `headline` and `said` are free of the user's text, and so safe as markup."""

    headline: str = ""
    said: list[str] = field(default_factory=list)  # sentences that bear it out
    caveats: list[str] = field(default_factory=list)
    table: list[list[str]] = field(default_factory=list)  # the first row is the header
    patches: dict[str, str] = field(default_factory=dict)  # by title
    notes: list[str] = field(default_factory=list)  # sentences that name models or tasks


def verdict_of(result: SearchResult | None, candidates: Collection[Candidate]) -> Findings:
    numbered = {each.number: each for each in candidates}
    best = best_of(numbered, result) if numbered else None
    if result and (result.leaked or result.gain is not None or result.stop_reason in ENDED):
        found = _verdict(result, len(best.test.by_task) if best and best.test else 0)
    else:
        found = Findings("No verdict yet.", [f"{lead_in(candidates, best.number if best else 0)}."])
        if best and best.number:
            found.said.append("That is provisional, since the proposer adapts to dev.")
    found.caveats += result.caveats if result else ()
    if best and best.race and best.race.on_cost:
        rival = f"candidate {best.race.rival}" if best.race.rival else "the baseline"
        found.said.append(f"On dev it scored the same as {rival}, and won on cost.")
    if result and best and best.dev and best.dev.episode and not best.dev.episode.calls:
        found.caveats.append("The best candidate never calls the model: its score is its code's.")
    return found


def lead_in(candidates: Collection[Candidate], best: int) -> str:
    if not any(each.status == "ranked" for each in candidates):
        return "The baseline has not finished dev"
    return f"Candidate {best} leads on dev" if best else "The baseline leads on dev"


def _verdict(result: SearchResult, tasks: int) -> Findings:
    best, old = result.best, result.baseline
    gain = result.gain, result.gain_ci_low, result.gain_ci_high
    if result.leaked:
        return Findings("No verdict.")
    if None in gain:
        return _untested(result)
    headline = {
        "improved": f"Candidate {best.number} is better than the baseline.",
        "worse": f"Candidate {best.number} led on dev, but is worse than the baseline.",
        "inconclusive": f"Test cannot tell candidate {best.number} from the baseline.",
    }[result.verdict]
    found = Findings(f"Unsealed: {headline}" if result.sealed is False else headline)
    found.said.append(
        f"On {tasks:,} test tasks it scores {best.test_score:.1%}, and the baseline "
        f"{old.test_score:.1%}. The gain and its 95% interval: {figures.points(*gain)} points."
    )
    if best.test_episode and old.test_episode:
        costs = figures.cost(best.test_episode), figures.cost(old.test_episode)
        found.said.append("An episode takes {}, against {}.".format(*costs))
    if result.margin is not None and result.verdict != "improved":
        shows = "shows" if result.within_margin else "does not show"
        found.said.append(f"Test {shows} that it loses at most {100 * result.margin:g} points.")
    if control := result.control:
        found.said.append(
            f"The control, the baseline with {control.attempts} attempts and a "
            f"{control.chosen_by}, scores {control.score.mean:.1%} for {figures.cost(control)} an "
            f"episode. The gain over it: {figures.interval(control.gain)}, {control.gain.verdict}."
        )
    again = f"These test tasks had by then been used {result.test_looks} times."
    found.said.append(again if result.test_looks > 1 else "It was the first use of test.")
    for model, own in result.model_gains.items():
        found.notes.append(f"With {model}, the gain is {figures.interval(own)} points.")
    return found


def _untested(result: SearchResult) -> Findings:
    if result.invalid and not result.candidates:
        return Findings("No proposal was valid, so nothing was compared with the baseline.")
    if best := result.best.number:
        said = "Test was skipped, so its gain is provisional."
        return Findings(f"Candidate {best} won on dev, and has no verdict.", [said])
    said = "It still leads on dev, so test is unused."
    return Findings("No candidate beat the baseline.", [said])


def effort_of(result: SearchResult) -> list[str]:
    """Where a search's spend went."""
    said = []
    if result.episodes_saved > 0:
        said.append(
            f"It played {result.episodes:,} episodes, and spared {result.episodes_saved:,} by "
            "stopping candidates early."
        )
    if calls := result.proposer_calls:
        usd, tokens = result.proposer_usd, result.proposer_tokens
        rest = None if usd is None or result.cost_usd is None else max(result.cost_usd - usd, 0)
        others = result.input_tokens + result.output_tokens - tokens
        said += [
            f"The proposer: {calls:,} calls, {tokens:,} tokens, {figures.dollars(usd)}.",
            f"The episodes: {result.model_calls - calls:,} calls, {others:,} tokens, "
            f"{figures.dollars(rest)}.",
        ]
    return said


def findings_of(command: str, result: Json) -> Findings:
    """Of a trial, from what its result.json holds."""
    readers = {"gate": _gate, "ablate": _ablation, "transfer": _transfer, "fork": _fork}
    readers["grid"] = _grid
    if not (result and command in readers):
        return Findings()
    found = readers[command](result)
    found.caveats += result.get("caveats", ())
    return found


def grid_findings(result: GridResult) -> Findings:
    harnesses = len({cell.harness for cell in result.cells})
    models = len(result.cells) // harnesses
    headline = f"{harnesses} {'harnesses' if harnesses > 1 else 'harness'} with {models} "
    headline += "models." if models > 1 else "model."
    if unfinished := sum(cell.stop_reason != "complete" for cell in result.cells):
        headline += f" The table is partial. Rows that are unfinished: {unfinished}."
    said = [*grid.KEY, grid.PASS_K] if grid.tries_in(result) else [*grid.KEY]
    table, notes = grid.table_of(result), grid.notes_of(result)
    return Findings(headline, said, grid.cautions_of(result), table, notes=notes)


def _grid(result: Json) -> Findings:
    return grid_findings(msgspec.convert(result, GridResult))


def _gate(result: Json) -> Findings:
    outcome, margin = result["outcome"], result["margin"]
    gain = msgspec.convert(result["gain"], Gain | None)
    decision = msgspec.convert(result.get("decision"), Decision | None)
    unsettled = {
        "unfinished": "The gate has no verdict yet.",
        "inconclusive": "The gate cannot tell.",
    }
    found = Findings(unsettled.get(outcome, f"The gate {outcome}."))
    allowed = f"A loss of up to {100 * margin:g} points is allowed."
    if decision:
        tasks = len(result["before"]["measurement"]["by_task"])
        grounds = _grounds(decision, margin, result["stop_reason"])
        found.said += [_change(decision, tasks), allowed, *grounds]
        if gain and decision.exact:
            found.said.append(f"For other tasks like these, it is {figures.interval(gain)}.")
    elif gain:  # of the first release, in which the measured loss decided
        said = f"The score changes by {figures.interval(gain)} points on {gain.tasks} tasks."
        found.said += [said, allowed]
    return found


def _change(decision: Decision, tasks: int) -> str:
    change = figures.points(decision.mean, decision.low, decision.high)
    times = "once" if decision.repeats == 1 else f"{decision.repeats} times"
    return (
        f"On these {tasks} tasks, each played {times}, the score changes by "
        f"{change.split()[0] if decision.exact else change} points."
    )


def _grounds(decision: Decision, margin: float, stop_reason: str) -> list[str]:
    if decision.exact == "same requests":
        return ["Both harnesses made the same requests, so repeats would tell no more."]
    if decision.exact:
        return ["Every repeat had the same replies, so more would tell no more."]
    large = f"a loss of {100 * (margin + LEEWAY):g} points"
    if decision.ruling == "passed":
        return [f"The measured change is within that, and {large} is ruled out."]
    if decision.ruling == "failed":
        return ["The loss is beyond that by more than chance explains."]
    how = HOW_TO_GO_ON.get(stop_reason, "run it again")
    doubt = f"the measured change is within that, but {large} is not ruled out"
    if not is_within(decision.mean, margin):
        doubt = "the measured loss is beyond that, but chance could explain it"
        how += "; or raise `--margin`, if such a loss is acceptable"
    return [
        f"It cannot tell: {doubt}.",
        f"If the change stays as measured, about {decision.repeats_needed:,} repeats in all would "
        f"settle it. To go on from here, {how}.",
    ]


def _ablation(result: Json) -> Findings:
    found = Findings(table=[["hunk", "gain alone", "lost by its removal"]])
    broken = {frozenset(v["hunks"]): v["problem"] for v in result["variants"] if v.get("problem")}
    every, margin = frozenset(hunk["number"] for hunk in result["hunks"]), 100 * result["margin"]

    def cell(gain: Json | None, kept: frozenset[int]) -> str:
        return "cannot run" if kept in broken else _interval(gain)

    for hunk in result["hunks"]:
        number, own = str(hunk["number"]), frozenset({hunk["number"]})
        found.patches[f"Hunk {number}"] = hunk["patch"]
        found.table.append([number, cell(hunk["alone"], own), cell(hunk["on_top"], every - own)])
    found.caveats = [f"With only hunks {sorted(kept)}: {why}" for kept, why in broken.items()]
    if result["gain"]:
        whole, tasks = _interval(result["gain"]), f"{result['gain']['tasks']} {result['split']}"
        found.headline = f"The whole change gains {whole} points, on {tasks} tasks."
    if smallest := result["smallest"]:
        hunks = ", ".join(map(str, smallest["hunks"]))
        found.said.append(
            f"The smallest part that comes within {margin:g} points of that is "
            f"{'hunks' if ',' in hunks else 'hunk'} {hunks}. It gains "
            f"{_interval(smallest['gain'])}, and takes {_tokens(smallest)} tokens an episode."
        )
    elif result["stop_reason"] == "complete":
        found.said.append(f"That is no gain of over {margin:g} points, so there is none to keep.")
    return found


def _transfer(result: Json) -> Findings:
    found = Findings(table=[["tasks", "model", "before", "after", "gain", "verdict", "tokens"]])
    for cell in result["cells"]:
        names = [
            f"{cell[name]} (searched)" if cell[f"new_{name}"] is False else cell[name]
            for name in ("tasks", "model")
        ]
        sides, gain = (cell["before"], cell["after"]), msgspec.convert(cell["gain"], Gain)
        scores = [figures.stored_score(side["score"]) for side in sides]
        tokens = " -> ".join(map(_tokens, sides))
        found.table.append([*names, *scores, figures.gain(gain), gain.verdict, tokens])
        for caveat in cell.get("caveats", ()):
            found.caveats.append(f"{cell['tasks']} with {cell['model']}: {caveat}")
    return found


def _fork(result: Json) -> Findings:
    if not result["after"]:
        return Findings("The fork has not ended.")
    parting = f"part at turn {result['parts_at']}" if result["parts_at"] else "never part"
    ends = {"the recording": result["before"] or {}, "the fork": result["after"]}
    keys = "score", "stop", "turns"
    rows = [[name, *(str(end.get(key, "")) for key in keys)] for name, end in ends.items()]
    said = "One episode is a hint, not proof."
    return Findings(f"The two {parting}.", [said], table=[["episode", *keys], *rows])


def _interval(gain: Json | None) -> str:
    return figures.interval(msgspec.convert(gain, Gain)) if gain else ""


def _tokens(measured: Json) -> str:
    return f"{measured['episode']['tokens']:,.0f}" if measured.get("episode") else ""
