"""Lexical ranking, for lessons and for stored examples."""

import re
from collections.abc import Sequence

# Chinese and Japanese have no spaces, so their runs are indexed as pairs of characters.
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
_RUNS = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")


def terms(text: str) -> list[str]:
    found: list[str] = []
    for run, word in _RUNS.findall(text.casefold()):
        if run:
            found += [run[i : i + 2] for i in range(max(len(run) - 1, 1))]
        else:
            found.append(word.removesuffix("s") if len(word) > 3 else word)  # "mugs" finds "mug"
    return found


class Index:
    """BM25 over a fixed list of texts."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._size = len(texts)
        self._bm25 = None
        documents = [terms(text) for text in texts]
        if any(documents):
            import bm25s

            self._bm25 = bm25s.BM25()
            self._bm25.index(documents, show_progress=False)

    def rank(self, query: str) -> list[tuple[int, float]]:
        """Every text's position and score, best first; equal scores keep their order."""
        wanted = terms(query)
        if self._bm25 is None or not wanted:
            return [(position, 0.0) for position in range(self._size)]
        scores = self._bm25.get_scores(wanted).tolist()
        return sorted(enumerate(scores), key=lambda pair: -pair[1])
