"""A search as people read it."""

import shlex
from collections.abc import Sequence
from textwrap import shorten

from metaharness.cli.output import print_patch, print_table, say
from metaharness.cli.views import closing, findings
from metaharness.report import figures, reading
from metaharness.report.findings import effort_of
from metaharness.report.reading import History
from metaharness.search.objective import frontier
from metaharness.search.records import Candidate, SearchResult, standings


def log(found: History) -> None:
    for line in found.about():
        say(line, "dim")
    columns = ["n", "parent", "commit", "race", "dev", "test", "tokens", "change"]
    print_table(columns, map(_cells, found.candidates))
    for each in (each for each in found.candidates if each.problem):
        say(f"Candidate {each.number} was turned down: {shorten(each.problem, 200)}", "yellow")
    if any(each.race for each in found.candidates):
        say(
            "Race: dev episodes where it did better (+) and worse (-) than the leader.",
            "dim",
        )
    say("Brackets hold 95% intervals. Tokens are for one episode.", "dim")
    if len(best := frontier(standings(found.candidates))) > 1:
        say("\nThe frontier of dev score against cost", "bold")
        costs = {
            c.number: figures.cost(c.dev.episode)
            for c in found.candidates
            if c.dev and c.dev.episode
        }
        rows = ((each.number, f"{each.score:.1%}", costs[each.number]) for each in best)
        print_table(["n", "dev", "an episode"], rows)
    say()
    result = found.result
    if result and result.gain is not None and not result.leaked:
        say(f"Verdict: {result.verdict}", "bold")
    findings(found.verdict())
    if result:
        say()
        for sentence in effort_of(result):
            say(sentence)
        closing(result)


def finished(result: SearchResult) -> None:
    log(history := reading.log(result.run_dir))
    run = shlex.quote(result.run_dir)
    git = "git" if result.repository == "." else f"git -C {shlex.quote(result.repository)}"
    say("\nNext:", "bold")
    say(f"  {git} log --graph --oneline --decorate --tags=mh/{result.name}")
    say(f"  metaharness view {run}")
    say(f"  metaharness show {run}")
    if result.best.number:
        say(f"  metaharness diff {run}")
    if result.verdict == "improved":
        say(f"  metaharness ablate {run} --dry-run")
    if result.verdict == "improved" or result.within_margin:
        origin = history.candidates[0].origin
        in_git = origin and origin.path and origin.commit
        where = f"--branch promote-{result.name}" if in_git else "--to my-harness"
        say(f"  metaharness promote {run} {where}")


def demo(result: SearchResult) -> None:
    say(f"\nThe history in git\n{reading.graph(result)}\n")
    if result.best.number:
        say("The winning diff")
        print_patch(reading.diff(result.run_dir).patch + "\n")
    finished(result)


def _cells(each: Candidate) -> Sequence[object]:
    race, dev, test = each.race, each.dev, each.test
    unranked = "" if each.status in ("stopped", "led") else each.status
    return (
        each.number,
        ", ".join(map(str, each.parents)),
        each.commit[:7],
        f"{race.label} +{race.better} -{race.worse} of {race.episodes}" if race else "",
        figures.score(dev.score) if dev and each.status == "ranked" else unranked,
        figures.score(test.score) if test and test.complete else "",
        f"{dev.episode.tokens:,.0f}" if dev and dev.episode and dev.complete else "",
        each.title,
    )
