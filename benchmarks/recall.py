"""Recall from a shared bank of 10,000 entries, while another agent goes on writing notes.

The words are drawn by Zipf's law, so that a query's common ones match most of the bank.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import bm25s

from metaharness.bpe import BPE
from metaharness.bpe.experience import FILE, TITLES, Bank, Lesson

SIZE, QUERIES = 10_000, 300
WORDS = [f"word{n}" for n in range(20_000)]
WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def sentence(length: int) -> str:
    return " ".join(random.choices(WORDS, cum_weights=WEIGHTS, k=length))


def milliseconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1000


def with_bm25s(texts: list[str], query: str) -> None:
    """It cannot add to an index, so each new note costs a new one. Tokenizing is left out."""
    index = bm25s.BM25()
    index.index(texts, show_progress=False)
    index.get_scores(query.split())


def main() -> None:
    random.seed(0)
    texts = [sentence(25) for _ in range(SIZE)]
    split = [text.split() for text in texts]
    rival = statistics.median(milliseconds(with_bm25s, split, sentence(8)) for _ in range(5))
    for kind in ("lessons", "waiting notes"):
        with tempfile.TemporaryDirectory() as folder:
            reader, writer = (BPE(Path(folder, name), bank=folder) for name in "ab")
            if kind == "lessons":
                lessons = (Lesson(n, random.choice([*TITLES]), t) for n, t in enumerate(texts, 1))
                Path(folder, FILE).write_bytes(Bank(lessons=tuple(lessons)).dumps())
            else:
                for text in texts:
                    writer.note(text)
            first, later = milliseconds(reader.recall, sentence(8)), []
            for _ in range(QUERIES):
                writer.note(sentence(25))
                later.append(milliseconds(reader.recall, sentence(8)))
        median, slow = statistics.median(later), statistics.quantiles(later, n=100)[-1]
        print(
            f"{SIZE:,} {kind}: {median:.2f} ms a recall, and {slow:.2f} at the 99th percentile; "
            f"{rival / median:.0f} times as fast as bm25s. The first takes {first:.0f} ms"
        )


if __name__ == "__main__":
    main()
