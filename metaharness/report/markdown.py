"""A run's summary in Markdown, for a pull request."""

import re
from pathlib import Path

from metaharness.core.errors import InputError
from metaharness.core.paths import without_paths
from metaharness.report import figures, reading
from metaharness.report.findings import Findings, effort_of, findings_of
from metaharness.report.runs import runs_under, state_of
from metaharness.run.folder import read_manifest

LONGEST_PATCH = 20_000  # characters. A pull request's text holds 65,536
LONGEST_REASON = 1500


def code(text: str) -> str:
    """Inline code, inside which no text is markup or a mention."""
    line = " ".join(text.split())[:300]
    fence = "`" * (1 + _longest_fence(line))
    return f"{fence} {line} {fence}" if "`" in line or not line else f"`{line}`"


def table(*rows: list[str]) -> str:
    """The first row is the header."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(c.replace('|', chr(92) + '|') for c in r)} |" for r in lines)


def summary(root: Path) -> str:
    sections = []
    for run in runs_under(root):
        try:
            sections += _sections(run)
        except (InputError, OSError) as error:
            sections += [f"## {code(run.name)}", f"It cannot be read: {_message(error)}"]
    return "\n\n".join(sections) + "\n"


def _sections(run: Path) -> list[str]:
    command, standing = read_manifest(run).command, state_of(run)
    result, spent = standing.result, standing.spent
    lines = [f"## {command.capitalize()} {code(run.name)}"]
    if command == "search":
        lines += _search(run)
    elif found := result.get("measurement"):
        score = figures.stored_score(found["score"])
        said = f"**{score}** on {found['scored']:,} of {found['planned']:,}"
        lines.append(f"{said} episodes of {code(result['split'])}. Errored: {found['errored']:,}.")
        if rates := found.get("pass_k"):
            lines.append(f"All of k tries succeed: {figures.pass_k(rates)}.")
        for role, use in found.get("roles", {}).items():
            lines.append(_message(figures.stored_roles({role: use})))
        if result["online"] or result["seen"]:
            lines.append("It learned from these tasks.")
    elif command == "train study" and (rows := result.get("rows")):
        parts = sorted({name for row in rows for name in row["parts"]})
        cells = [["", *map(code, parts)]]
        for row in rows:
            scores = (row["parts"].get(name, {}).get("score") for name in parts)
            cells.append([code(row["title"]), *map(figures.stored_score, scores)])
        lines.append(table(*cells))
        lines += dict.fromkeys(code(text) for row in rows for text in row.get("caveats", ()))
    elif "steps" in result:
        lines.append(
            f"Trained for {result['steps']:,} steps, in {result['seconds'] / 60:.1f} minutes."
        )
    lines += _findings(findings_of(command, result))
    spend = f"{spent.calls:,.0f} calls, {spent.tokens:,.0f} tokens, {figures.dollars(spent.usd)}"
    if spent.unanswered_usd:
        spend += f", and up to {figures.dollars(spent.unanswered_usd)} for calls with no answer"
    return [*lines, f"State: {standing.state}. Intervals are 95%. Spent: {spend}."]


def _search(run: Path) -> list[str]:
    history = reading.history_in(run)
    rows = [
        [
            str(each.number),
            ", ".join(map(str, each.parents)),
            code(each.title),
            figures.score(each.dev.score) if each.dev and each.status == "ranked" else each.status,
            figures.score(each.test.score) if each.test and each.test.complete else "",
        ]
        for each in history.candidates
    ]
    lines = [*_findings(history.verdict()), table(["", "from", "change", "dev", "test"], *rows)]
    if history.result and (effort := effort_of(history.result)):
        lines.append(" ".join(effort))
    if about := history.about():
        lines.append("\n".join(f"- {code(each)}" for each in about))
    if history.result and history.result.best.number:
        found = reading.diff(str(run))
        for number, text in found.hypotheses.items():
            lines.append(f"Why candidate {number} was proposed:\n\n{_block(text[:LONGEST_REASON])}")
        patch = found.patch
        lines.append(f"The change from the baseline:\n\n{_block(patch[:LONGEST_PATCH], 'diff')}")
        if len(patch) > LONGEST_PATCH:
            lines.append("The rest of the change is left out.")
    return lines


def _findings(found: Findings) -> list[str]:
    lines = [" ".join([f"**{found.headline}**", *found.said])] if found.headline else []
    lines += map(_message, [*found.notes, *found.caveats])
    lines += [f"{title}: {code(patch)}" for title, patch in found.patches.items()]
    if rows := [[cell and _message(cell) for cell in row] for row in found.table[1:]]:
        lines.append(table(found.table[0], *rows))
    return lines


def _message(text: object) -> str:
    return code(without_paths(text))


def _block(text: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + _longest_fence(text))
    return f"{fence}{language}\n{text}\n{fence}"


def _longest_fence(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
