"""Finds what a column holds from its name."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from metaharness.environments.tables.sheet import Cells, as_text
from metaharness.errors import InputError, nearest


@dataclass(frozen=True)
class Wanted:
    names: Sequence[str]  # the usual ones, or the one that the user gave
    flag: str = ""  # that names it. With none, the first usual name wins
    given: bool = False
    required: bool = True  # if it has a flag


def plain(name: object) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)).casefold()) or str(name)


@dataclass
class Columns:
    wanted: Mapping[str, Wanted]
    used: dict[str, dict[str, None]] = field(default_factory=dict)  # the names met, by purpose
    unused: dict[str, None] = field(default_factory=dict)
    _found: dict[tuple[str, ...], dict[str, list[str]]] = field(default_factory=dict)

    def required_in(self, names: Iterable[object]) -> int:
        """How many of the required columns a line names. It may be a header."""
        own = set(map(plain, names))
        required = (each for each in self.wanted.values() if each.flag)
        return sum(not own.isdisjoint(map(plain, each.names)) for each in required)

    def pick(self, cells: Cells, where: str) -> Cells:
        """The cells by purpose. Two columns of one purpose must agree."""
        if (names := tuple(cells)) not in self._found:
            self._found[names] = self._find(names, where)
        picked = {}
        for purpose, (first, *others) in self._found[names].items():
            flag = self.wanted[purpose].flag
            for other in others if flag else ():
                if as_text(cells[other]) != as_text(cells[first]):
                    raise InputError(
                        f"{where} has both {first!r} and {other!r}, which differ. Rename one, or "
                        f"name the one that is meant with {flag}."
                    )
            picked[purpose] = cells[first]
        return picked

    def described(self) -> str:
        used = (f"{' or '.join(map(repr, own))} as the {use}" for use, own in self.used.items())
        unused = f" Not used: {', '.join(map(repr, self.unused))}." if self.unused else ""
        return f"Columns: {', '.join(used)}.{unused}"

    def _find(self, names: Sequence[str], where: str) -> dict[str, list[str]]:
        found, taken = {}, {plain(w.names[0]) for w in self.wanted.values() if w.given}
        for purpose, wanted in self.wanted.items():
            usual = [name for name in map(plain, wanted.names) if wanted.given or name not in taken]
            if own := [name for each in usual for name in names if plain(name) == each]:
                found[purpose] = own
                self.used.setdefault(purpose, {})[own[0]] = None
            elif wanted.given and not self._found:
                missing = wanted.names[0]
                raise InputError(f"{where} has no column {missing!r}. {nearest(missing, names)}")
            elif wanted.flag and wanted.required and not self._found:
                raise InputError(
                    f"{where} has no column for the {purpose}, such as {wanted.names[0]!r}. It has "
                    f"{', '.join(map(repr, names[:30]))}. Name one with {wanted.flag}."
                )
        self.unused |= dict.fromkeys(n for n in names if all(n != o[0] for o in found.values()))
        return found
