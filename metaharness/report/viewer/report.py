"""`report`: every page in one file, a summary in Markdown, or a grid's table as CSV."""

import base64
import gzip
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl

import msgspec

from metaharness.core.errors import InputError
from metaharness.core.options import check_range
from metaharness.core.types import Record
from metaharness.report.export import write_csv
from metaharness.report.grid import rows_under
from metaharness.report.markdown import summary
from metaharness.report.reading import history_in
from metaharness.report.runs import check_out, runs_under
from metaharness.report.unpacking import readable
from metaharness.report.viewer.pages import page
from metaharness.report.viewer.site import HOME, Site, address
from metaharness.report.viewer.traces import words_in
from metaharness.traces.reader import read_whole_or_part

TRACES = 200


class Reported(Record, frozen=True):
    out: str
    traces: int
    traces_left_out: int  # of those that it links to


def report(
    runs: str | Path, out: str | Path, *, traces: int = TRACES, test_traces: bool = False
) -> Reported:
    """Write HTML that needs nothing else; or by the end of `out`, Markdown or a grid's CSV."""
    check_range("traces", traces, 0)
    check_out(out := Path(out))
    with readable(runs) as root:
        if not any(runs_under(root)):
            raise InputError(f"{runs} holds no run.")
        return _write(Site(root, live=False), out, traces, test_traces)


def _write(site: Site, out: Path, traces: int, test_traces: bool) -> Reported:
    if out.suffix.lower() not in (".html", ".htm", ".md", ".csv"):
        raise InputError("--out must end in .html or .md, or for a grid's table in .csv.")
    if out.suffix.lower() == ".csv":
        rows = rows_under(site.root)
        out.parent.mkdir(parents=True, exist_ok=True)
        write_csv(list(rows[0]), rows, out)
        return Reported(str(out), 0, 0)
    if out.suffix.lower() == ".md":
        text, done = summary(site.root), Reported(str(out), 0, 0)
    else:
        book = _Book(site)
        left_out = book.fill(traces, test_traces)
        text = site.shell({"where": book.where, "packs": book.packs})
        done = Reported(str(out), len(book.traces), left_out)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, "utf-8", errors="replace")
    return done


class _Wanted(NamedTuple):
    """A page of one or two traces. The fields order them, so that every list gives its first."""

    minor: bool
    alone: bool  # the pairs of flipped tasks come before
    place: int  # on the page that links to it
    traces: list[str]


def _best_in(search: Path) -> int:
    with suppress(InputError, OSError):  # its page says what is damaged
        return history_in(search).best()
    return 0


class _Book:
    """Pages in compressed packs. A trace shares one with its turns, whose prompts repeat."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.where: dict[str, int] = {}
        self.packs: list[str] = []
        self.traces: set[str] = set()
        self._best = cache(_best_in)

    def fill(self, most: int, test_traces: bool) -> int:
        """Gives the number of traces that were left out."""
        waiting, later = deque([HOME]), dict[str, _Wanted]()
        while waiting:
            if (link := waiting.popleft()) not in self.where:
                links = self._pack(link)
                of_traces = [each for each in links if each.startswith(("trace", "pair"))]
                waiting += (each for each in links if not each.startswith(("trace", "pair")))
                for place, each in enumerate(of_traces):
                    if each not in later:
                        later[each] = self._wanted(each, place)
        for link in sorted(later, key=later.__getitem__):
            new = set(later[link].traces) - self.traces
            if len(self.traces) + len(new) <= most and (
                test_traces or not any(map(self._is_test, new))
            ):
                for name in new:
                    self._pack(address("trace", at=name), name)
                self.traces |= new
                if link not in self.where:
                    self._pack(link)
        return len({name for each in later.values() for name in each.traces} - self.traces)

    def _wanted(self, link: str, place: int) -> _Wanted:
        names = [name for _, name in parse_qsl(link.partition("?")[2])]
        return _Wanted(any(map(self._is_minor, names)), len(names) == 1, place, names)

    def _is_minor(self, name: str) -> bool:
        """Whether it is of a candidate that is neither its search's baseline nor its best."""
        path = self._site.root / name
        match path.relative_to(run := self._site.run_of(path)).parts:
            case "candidates", number, *_:
                return number not in ("0", str(self._best(run)))
        return False

    def _pack(self, link: str, trace: str = "") -> list[str]:
        """Gives the links of its page."""
        self._site.links.clear()
        pages = {link: page(self._site, link)}
        links = [each for each in self._site.links if not each.startswith("turn")]
        if trace:
            for each in [each for each in self._site.links if each.startswith("turn")]:
                pages[each] = page(self._site, each)
            words = words_in(read_whole_or_part(self._site.root / trace)[0])
            pages[address("words", at=trace)] = words
        self.where |= dict.fromkeys(pages, len(self.packs))
        self.packs.append(
            base64.b64encode(gzip.compress(msgspec.json.encode(pages), mtime=0)).decode()
        )
        return links

    def _is_test(self, name: str) -> bool:
        path = self._site.root / name
        spec = read_whole_or_part(path)[0].start.spec
        return spec.task.split == "test" if spec else path.parent.name == "test"
