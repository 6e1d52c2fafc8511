"""A study's plots, one line for each row that GRPO trained."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from metaharness_rl.comparison import StudyRow
from metaharness_rl.results import read_metrics

PLOTS = {  # file -> the metric, the title, and the axis
    "learning": ("success", "Learning curve", "success of the training rollouts"),
    "annealing": ("meta_actions", "Harness annealing", "meta-actions an episode"),
    "evolution": ("lessons", "Harness evolution", "lessons in the bank"),
}


def draw_plots(rows: Sequence[StudyRow], folder: Path) -> list[Path]:
    """A faint line joins the updates, and a bold one their running means."""
    runs = [(row.title, read_metrics(Path(row.training))) for row in rows if row.training]
    runs = [(title, metrics) for title, metrics in runs if any("success" in m for m in metrics)]
    paths = []
    for name, (metric, heading, unit) in PLOTS.items():
        if not any(metric in entry for _, metrics in runs for entry in metrics):
            continue
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        for number, (title, metrics) in enumerate(runs):
            steps = [entry["step"] or 0 for entry in metrics if metric in entry]
            if not steps:  # a consolidator's training has only success
                continue
            values = [entry[metric] or 0 for entry in metrics if metric in entry]
            reach = 0 if metric == "lessons" else len(values) // 20
            means = [fmean(values[max(n - reach, 0) : n + reach + 1]) for n in range(len(values))]
            axes.plot(steps, values, color=f"C{number}", alpha=0.25, linewidth=1, marker=".")
            axes.plot(steps, means, color=f"C{number}", label=" " + title.replace("$", r"\$"))
        axes.set(title=heading, xlabel="update", ylabel=unit)
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if metric == "success":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(path := folder / f"{name}.png", dpi=110)
        paths.append(path)
    return paths
