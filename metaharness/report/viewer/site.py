"""A folder of runs as pages. An address is VIEW?NAME=VALUE, and names files from that folder."""

import base64
import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
import msgspec
from markupsafe import Markup

from metaharness.core.errors import InputError
from metaharness.core.paths import without_paths
from metaharness.core.storage import digest
from metaharness.report import figures
from metaharness.report.index import in_a_word
from metaharness.report.viewer.briefs import label_of_arm
from metaharness.run.layout import MANIFEST, with_result

HERE = Path(__file__).parent
SCRIPTS = "chart.umd.min.js", "idiomorph.min.js", "charts.js", "pages.js", "place.js", "app.js"
HOME = "runs"  # a link to a bare # would scroll the page before its place is kept

Query = Mapping[str, str]


def address(view: str, **query: Any) -> str:
    """As the page's script writes it: in order, and without what is empty."""
    pairs = sorted((name, str(value)) for name, value in query.items() if value not in ("", None))
    return f"{view}?{urlencode(pairs, safe='/', quote_via=quote)}".removesuffix("?")


@dataclass(frozen=True)
class Site:
    root: Path
    live: bool = True  # or else it is written into a report
    links: list[str] = field(default_factory=list)  # of the pages so far, if it is not live

    def find(self, name: str) -> Path:
        """A file or folder of a run under the root, whatever links lead elsewhere."""
        path = (self.root / name).resolve() if "\0" not in name else self.root.parent
        within = (each for each in (path, *path.parents) if each.is_relative_to(self.root))
        if not (any((each / MANIFEST).is_file() for each in within) and path.exists()):
            raise InputError(f"No run here holds {name}.")
        return path

    def run_of(self, path: Path) -> Path:
        return next(each for each in (path, *path.parents) if (each / MANIFEST).is_file())

    def whole(self, path: Path) -> Path:
        """As `run_of`, but a column stands for its grid or its transfer."""
        whole = with_result(run := self.run_of(path))
        return whole if whole.is_relative_to(self.root) else run

    def label(self, arm: Path, with_run: bool = False) -> str:
        """What people call a folder of episodes, whose own name may be a hash."""
        if arm == (run := self.whole(arm)):
            return self.title(run)
        own = self.message(label_of_arm(arm, run))
        return f"{own} of {self.title(run)}" if with_run else own

    def outer(self, run: Path) -> Path | None:
        """The run that this one is a stage of, if that is shown here."""
        above = (each for each in run.parents if each.is_relative_to(self.root))
        return next((each for each in above if (each / MANIFEST).is_file()), None)

    def name(self, path: Path) -> str:
        return os.fsencode(path.relative_to(self.root).as_posix()).decode(errors="replace")

    def title(self, path: Path) -> str:
        return self.root.name if path == self.root else self.name(path)

    def message(self, text: object) -> str:
        return str(text) if self.live else without_paths(text)

    def link(self, view: str, **query: Any) -> str:
        named = {key: self.name(v) if isinstance(v, Path) else v for key, v in query.items()}
        if not self.live:
            self.links.append(address(view, **named))
        return f"#{address(view, **named)}"

    def render(self, template: str, **variables: Any) -> str:
        page = _TEMPLATES.get_template(f"{template}.html.j2")
        return page.render(site=self, link=self.link, **variables)

    def shell(self, packed: Any = None) -> str:
        """The one document. Its policy lets only its own scripts run, and load nothing."""
        scripts = [(HERE / "static" / name).read_text("utf-8") for name in SCRIPTS]
        digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
        sources = " ".join(f"'sha256-{digest}'" for digest in digests)
        policy = (
            f"default-src 'none'; script-src {sources}; style-src 'unsafe-inline'; img-src data:; "
            "base-uri 'none'; form-action 'none'" + "; connect-src 'self'" * self.live
        )
        style = Markup((HERE / "static/style.css").read_text("utf-8"))
        return self.render(
            "shell", policy=policy, style=style, scripts=map(Markup, scripts), packed=packed
        )


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(HERE / "templates"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_FILTERS: dict[str, Callable[..., str]] = {
    "score": figures.stored_score,
    "roles": figures.stored_roles,
    "pass_k": figures.pass_k,
    "in_a_word": in_a_word,
    "dollars": figures.dollars,
    "count": lambda number: "" if number is None else f"{number:,.0f}",
    "points": lambda gain: figures.points(
        *(msgspec.to_builtins(gain)[n] for n in ("mean", "low", "high"))
    ),
    "when": lambda seconds: f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}",
    "key": lambda name: f"k{digest(os.fsencode(str(name)))[:12]}",  # an element's id
    "json": lambda value: msgspec.json.encode(value).decode(),
    "clipped": lambda text, most: text if len(text) <= most else f"{text[:most]}…",
}
_TEMPLATES.filters |= _FILTERS
