"""Finds what a column holds from its name."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from metaharness.core.errors import InputError, nearest
from metaharness.environments.tables.sheet import Cells, as_text, decoded

# A `text` or `label` inside one of these is not the row's own.
PARTS = re.compile(r"(?i)(?:choices|options|targets|answers|contexts?|passages?)\.")


@dataclass(frozen=True)
class WantedColumn:
    names: Sequence[str]  # the usual ones, or the one that the user gave
    flag: str = ""  # that names it. With none, the first usual name wins
    given: bool = False
    required: bool = True  # if it has a flag
    otherwise: Sequence[str] = ()  # where it has no usual name, the first of these


def plain(name: object) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)).casefold()) or str(name)


def with_nested(cells: Cells, depth: int = 3) -> Cells:
    """Also the fields of its objects, under names such as `reward_model.ground_truth`."""
    every = dict(cells)
    for name, cell in cells.items() if depth else ():
        if isinstance(inner := decoded(cell), dict):
            every |= {f"{name}.{key}": each for key, each in with_nested(inner, depth - 1).items()}
    return every


@dataclass
class Columns:
    wanted: Mapping[str, WantedColumn]
    header: Sequence[str] = ()  # of a grid that has none
    used: dict[str, dict[str, None]] = field(default_factory=dict)  # the names met, by purpose
    unused: dict[str, None] = field(default_factory=dict)
    _found: dict[tuple[str, ...], dict[str, list[str]]] = field(default_factory=dict)

    def required_in(self, names: Iterable[object]) -> int:
        """How many of the required columns a line names. It may be a header."""
        own = set(map(plain, names))
        required = (each for each in self.wanted.values() if each.flag)
        return sum(not own.isdisjoint(map(plain, (*w.names, *w.otherwise))) for w in required)

    def names_in(self, cells: Cells, where: str) -> dict[str, str]:
        """A row's columns by purpose. Two columns of one purpose must agree."""
        if (names := tuple(cells)) not in self._found:
            self._found[names] = self._find(names, where)
        for purpose, (first, *others) in self._found[names].items():
            flag = self.wanted[purpose].flag
            for other in others if flag else ():
                if as_text(cells[other]) != as_text(cells[first]):
                    raise InputError(
                        f"{where} has both {first!r} and {other!r}, which differ. Rename one, or "
                        f"name the one that is meant with {flag}."
                    )
        return {purpose: own[0] for purpose, own in self._found[names].items()}

    def pick(self, cells: Cells, where: str) -> Cells:
        """The cells by purpose."""
        return {purpose: cells[name] for purpose, name in self.names_in(cells, where).items()}

    def use(self, purpose: str, names: Iterable[str]) -> None:
        for name in names:
            self.used.setdefault(purpose, {})[name] = None

    def described(self) -> str:
        used = []
        for use, own in self.used.items():
            between = " and " if use in ("context", "choices") else " or "
            used.append(f"{between.join(map(repr, own))} as the {use.rstrip(' 0123456789')}")
        roots = {name.partition(".")[0] for own in self.used.values() for name in own}
        idle = [n for n in self.unused if not any(n in own for own in (roots, *self.used.values()))]
        unused = f" Not used: {', '.join(map(repr, idle))}." if idle else ""
        return f"Columns: {', '.join(used)}.{unused}"

    def _find(self, every: Sequence[str], where: str) -> dict[str, list[str]]:
        names = [name for name in every if name.rpartition(".")[0] not in every or "." not in name]
        found, taken = {}, {plain(w.names[0]) for w in self.wanted.values() if w.given}
        for purpose, wanted in self.wanted.items():
            if own := _named(wanted, names, every, taken):
                found[purpose] = own
                self.use(purpose, own[:1])
            elif wanted.given and not self._found:
                missing = wanted.names[0]
                raise InputError(f"{where} has no column {missing!r}. {nearest(missing, every)}")
            elif wanted.flag and wanted.required and not self._found:
                raise InputError(
                    f"{where} has no column for the {purpose}, such as {wanted.names[0]!r}. It has "
                    f"{', '.join(map(repr, every[:30]))}. Name one with {wanted.flag}."
                )
        self.unused |= dict.fromkeys(names)
        return found


def _named(
    wanted: WantedColumn, top: Sequence[str], every: Sequence[str], taken: set[str]
) -> list[str]:
    """Its usual columns; or else its first other column; or else such fields of an object."""
    if wanted.given:
        return [name for name in every if plain(name) == plain(wanted.names[0])]
    usual, others = (
        [name for name in map(plain, own) if name not in taken]
        for own in (wanted.names, wanted.otherwise)
    )
    inner = [name for name in every if name not in top and not PARTS.search(name)]
    inner = inner if wanted.flag and wanted.required else []
    return (
        [name for each in usual for name in top if plain(name) == each]
        or [name for each in others for name in top if plain(name) == each][:1]
        or [name for each in usual for name in inner if plain(name.rpartition(".")[2]) == each]
    )
