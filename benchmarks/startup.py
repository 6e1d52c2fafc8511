"""Times `metaharness --help` against the help of an empty Typer app, in alternating runs."""

import statistics
import subprocess
import sys
import time

EMPTY = "import typer; app = typer.Typer({}); app.command()(lambda: None); app()"
COMMANDS = {
    "metaharness": ["-m", "metaharness"],
    "empty Typer app": ["-c", EMPTY.format("")],
    "empty Typer app, plain help": ["-c", EMPTY.format("rich_markup_mode=None")],
}
RUNS = 30


def main() -> None:
    seconds: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for _ in range(RUNS):
        for name, arguments in COMMANDS.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments, "--help"], check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - start)
    ours = statistics.median(seconds.pop("metaharness"))
    print(f"metaharness: {ours * 1000:.0f} ms, the median of {RUNS}")
    for name, own in seconds.items():
        theirs = statistics.median(own)
        print(f"{name}: {theirs * 1000:.0f} ms; ours takes {ours / theirs:.2f} times as long")


if __name__ == "__main__":
    main()
