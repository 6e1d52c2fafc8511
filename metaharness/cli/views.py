"""Results as people read them."""

import shlex
from collections.abc import Sequence
from textwrap import shorten

from metaharness.cli.output import print_patch, print_table, print_wide, say
from metaharness.report import figures
from metaharness.report.findings import Findings, grid_findings
from metaharness.report.reading import Diff, Row, Shown
from metaharness.run.cells import GridResult
from metaharness.run.measurement import Cost, Measurement
from metaharness.run.results import Estimate, EvalResult, MeteredResult, Sizes

MOST_FLIPS = 10


def evaluation(result: EvalResult) -> None:
    measurement(result.split, result.measurement)
    if result.online:
        say("This is an online score: the harness learned from these tasks as they came.")
    if result.seen:
        say(
            f"The memory had learned from {result.seen} of these tasks: this is a fit score.",
            "yellow",
        )
    for line in figures.split_notes(result.split, result.test_looks, [result.measurement]):
        say(line)
    closing(result)
    say(f"Traces: {result.run_dir}/episodes")
    if result.score == 0 and (task := next(iter(result.measurement.by_task), None)):
        words = shlex.join([result.run_dir, "--task", task])
        say(f"Nothing scored. To see what was answered: metaharness show {words}", "yellow")
    say(f"Next: metaharness view {shlex.quote(result.run_dir)}")


def grid(result: GridResult) -> None:
    found = grid_findings(result)
    say(found.headline, "bold")
    for note in found.notes:
        say(note)
    say()
    print_wide(found.table, keys=2)
    for caveat in found.caveats:
        say(caveat, "yellow")
    for sentence in found.said:
        say(sentence, "dim")
    closing(result)
    for cell in result.cells:
        say(f"{cell.harness} with {cell.model}: {cell.run_dir}", "dim")
    say(f"Next: metaharness view {shlex.quote(result.run_dir)}")


def measurement(split: str, found: Measurement) -> None:
    say(
        f"{split}: {figures.score(found.score)} on {found.scored} of {found.planned} episodes",
        "bold",
    )
    if found.errored:
        say(f"{found.errored} errored, and have no score.", "yellow")
    if not found.complete and found.scored:
        say("This score is partial: the missing episodes may differ from the rest.", "yellow")
    if found.pass_k:
        say(f"All of k tries succeed: {figures.pass_k(found.pass_k)}")
    parts = found.subsets if len(found.subsets) > 1 else {}
    parts = parts | (found.groups if 1 < len(found.groups) <= min(8, found.scored / 2) else {})
    if parts:
        print_table(
            ["part", "score", "tasks"], ((n, figures.score(s), s.tasks) for n, s in parts.items())
        )
    if cost := found.episode:
        say(
            f"An episode: {cost.turns:.1f} turns, {cost.meta_actions:.1f} meta-actions, "
            f"{cost.calls:.1f} calls, {cost.tokens:,.0f} tokens, {figures.dollars(cost.usd)}"
        )
    if found.saved:
        say(f"Batches took {figures.dollars(found.saved)} off an episode.")
    for line in figures.roles(found.roles):
        say(line)
    if found.stops:
        say("Stops: " + ", ".join(f"{stop} {count}" for stop, count in found.stops.items()))
    if found.short_replies:
        say(f"Replies cut off at their token limit, or refused: {found.short_replies}", "yellow")
    if len(found.versions) > 1:
        say("Versions: " + ", ".join(f"{name} {count}" for name, count in found.versions.items()))
    for stop, detail in found.failures.items():
        say(f"First {stop}: {detail}", "yellow")


def shown(found: Shown) -> None:
    say(f"{found.name}: {found.caveat}" if found.caveat else found.name, "bold")
    if candidate := found.candidate:
        parent = "".join(f", from candidate {number}" for number in candidate.parents)
        say(f"Commit {candidate.commit}, by {candidate.proposer}{parent}\n\n{candidate.hypothesis}")
        if race := candidate.race:
            say(f"\nIts race: {race.told}.")
    splits = ("train", "dev", "test")
    own = {s: getattr(candidate, s) for s in splits} if candidate else {"score": found.measurement}
    for split, each in own.items():
        if each:
            say()
            measurement(split, each)
    say(f"\nFiles: {', '.join(found.files)}\nMemory: {', '.join(found.memory_files) or 'none'}\n")
    print_patch(found.patch)


def diff(found: Diff) -> None:
    _unlike([found.before, found.after])
    for number, hypothesis in found.hypotheses.items():
        say(f"Candidate {number}: {hypothesis.splitlines()[0] if hypothesis else ''}", "bold")
    if found.hypotheses:
        say()
    print_patch(found.patch or "The harness files are the same.")
    say()
    _table([found.before, found.after], tested=bool(found.verdict))
    better = sum(flip.after > flip.before for flip in found.flipped)
    say(f"\nTasks that flipped: {better} better, {len(found.flipped) - better} worse")
    listed = sorted(found.flipped, key=lambda flip: flip.after - flip.before)[:MOST_FLIPS]
    for flip in listed:
        say(f"  {flip.before:g} -> {flip.after:g}  {flip.task}  {shorten(flip.goal, 70)}".rstrip())
    if len(found.flipped) > MOST_FLIPS:
        say("  and more: --json lists them all")
    if listed:
        words = [found.before.name, found.after.name, "--task", listed[0].task]
        say(f"Where two episodes part: metaharness diff {shlex.join(words)}")
    if found.verdict:
        say()
        findings(found.verdict)


def costs(cost: Cost | None) -> list[str]:
    return [f"{cost.turns:.1f}", f"{cost.tokens:,.0f}", figures.dollars(cost.usd)] if cost else []


def rows(found: Sequence[Row]) -> None:
    _unlike(found)
    _table(found)


def _unlike(found: Sequence[Row]) -> None:
    for row in (row for row in found if row.differences):
        say(f"{found[0].name} and {row.name} differ in more than the harness.", "bold yellow")
        say("".join(f"  {sentence}\n" for sentence in row.differences), "yellow")


def _table(found: Sequence[Row], tested: bool = False) -> None:
    def cells(row: Row) -> Sequence[object]:
        usual = costs(row.episode)
        if row.against and row.against != found[0].episode:
            usual = [f"{a} (from {b})" for a, b in zip(usual, costs(row.against), strict=False)]
        score = figures.score(row.score) + ("" if row.complete else ", partial")
        return row.name, score, figures.gain(row.gain) if row.gain else "", *usual

    print_table(["", "score", "paired gain", "turns", "tokens", "cost"], map(cells, found))
    for row in found:
        if row.caveat and not tested:  # the verdict, which follows, says it
            say(f"{row.name}: {row.caveat}.", "yellow")
    say("Intervals are 95%. Costs are for one episode, on the tasks of the paired gain.", "dim")
    say("A gain on dev is provisional.", "dim")


def findings(found: Findings) -> None:
    for title, patch in found.patches.items():
        say(title, "bold")
        print_patch(patch + "\n")
    if found.table:
        print_table(found.table[0], found.table[1:])
    if found.headline:
        say(found.headline, "bold")
    for sentence in (*found.said, *found.notes):
        say(sentence)
    for caveat in found.caveats:
        say(caveat, "yellow")


def estimate(found: Estimate) -> None:
    for message in found.prompt:
        say(f"[{message.role}]", "bold")
        say(f"{message.content}\n")
    if found.prompt and found.label is None:
        say("This prompt is from a short rehearsal, which has fewer turns than the run.\n", "dim")
    if found.label is not None:
        say("[the label, which the model is not shown]", "bold")
        say(f"{found.label}\n")
    if found.most and found.most.episodes > found.episodes:
        say(f"At least {_amounts(found)}\nAt most {_amounts(found.most)}")
    else:
        say(_amounts(found))
    say(found.assumptions, "dim")
    if found.sizes:
        say(_sizes(found.sizes))


def _sizes(found: Sizes) -> str:
    goal = f"To confirm a true gain of {found.points:g} points four times in five"
    if found.dev_size is None:
        why = ", as the harness or the model's table sets a temperature of 0" * found.greedy
        return (
            f"{goal}, you need about {found.test_size:,} test tasks, and have "
            f"{found.test_tasks:,}. Repeats cannot make up for that{why}. Of tasks that come with "
            "no splits, three in ten go to test."
        )
    usd, tokens = found.budget_usd, found.budget_tokens
    budget = f"--budget-usd {usd}" if usd else f"--budget-tokens {tokens}"
    sizes = f"--dev-size {found.dev_size} --test-size {found.test_size} --repeats {found.repeats}"
    return f"{goal}:\n  {sizes} {budget}"


def _amounts(found: Estimate) -> str:
    return (
        f"{found.episodes:,} episodes: about {found.model_calls:,} calls, {found.tokens:,} tokens, "
        + figures.dollars(found.cost_usd)
    )


def closing(spend: MeteredResult) -> None:
    """What a run spent, and why it stopped."""
    say(
        f"Spent: {spend.model_calls:,} calls, {spend.input_tokens:,} tokens in "
        f"({spend.cached_tokens:,} cached), {spend.output_tokens:,} out, "
        f"{figures.dollars(spend.cost_usd)}"
    )
    if spend.lost_calls:
        charge = f" The total counts them at their worst, {figures.dollars(spend.lost_usd)}."
        say(f"Calls never answered, besides: {spend.lost_calls}.{charge if spend.lost_usd else ''}")
    ending(spend.stop_reason, spend.stop_detail, spend.run_dir)


def ending(reason: str, detail: str, folder: str) -> None:
    if reason == "exhausted":
        say(detail)
    elif reason != "complete":
        say(f"Stopped ({reason}): {detail}", "yellow")
        say(f"Once that is fixed, the same command resumes the run in {folder}.")
