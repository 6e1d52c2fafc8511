"""Belief for ALFWorld, in either grammar.

Only the agent changes the world, so whatever an observation has shown stays true until a later
one changes it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

_NAME = r"[a-z]+ \d+"
_GAINED = {"clean": "clean", "heat": "hot", "cool": "cool", "sliced": "sliced", "turn on": "on"}
_OPPOSITE = {"hot": "cool", "cool": "hot"}


@dataclass
class Place:
    open: bool | None = None  # None: it has no door, or none has been seen
    searched: bool = False  # whether `objects` is everything in it
    objects: set[str] = field(default_factory=set)


class AlfworldBelief:
    """The attributes are the whole belief; `track` only puts them into words."""

    def __init__(self) -> None:
        self.here: list[str] = []  # the receptacles known to be in reach, first the one gone to
        self.holding: str | None = None
        self.places: defaultdict[str, Place] = defaultdict(Place)
        self.states: dict[str, set[str]] = {}  # every object seen -> clean, hot, cool, sliced, on
        self.inside: dict[str, str] = {}  # an object -> the object, such as a mug, that holds it
        self.near: dict[str, str] = {}  # an object used or sliced unseen -> where that happened

    def observe(self, command: str, observation: str) -> None:
        def said(pattern: str) -> re.Match[str] | None:
            return re.search(pattern.replace("@", f"({_NAME})"), observation)

        if room := said(r"Looking quickly around you, you see ([^.]*)"):
            for name in _names(room[1]):
                self.places.setdefault(name, Place())
        if said("You arrive at"):
            self.here = []  # the description that follows names the place, in both grammars
        if facing := said(r"You are facing the ([^.]*)"):
            for name in _names(facing[1]):
                self._reach(name)
        if said("Nothing happens"):
            # The way to a known receptacle is refused only when it shares the agent's spot.
            going = re.fullmatch(f"go to ({_NAME})", command.strip())
            if going and going[1] in self.places:
                self._reach(going[1])

        if shut := said("The @ is closed") or said("You close the @"):
            self._reach(shut[1]).open = False
        elif shown := said(r"The @ is open\. In it, you see ([^.]*)"):
            self._search(shown[1], shown[2]).open = True
        elif shown := said(r"On the @, you see ([^.]*)"):
            self._search(shown[1], shown[2])
        elif taken := said("You pick up the @ from the @"):
            self.holding = self._see(taken[1])
            self._reach(taken[2]).objects.discard(taken[1])
            self.near.pop(taken[1], None)
        elif placed := said("You (?:move|put) the @ (?:to|in/on) the @"):
            self.holding = None
            self._reach(placed[2]).objects.add(self._see(placed[1]))
        elif changed := said("You (clean|heat|cool|sliced|turn on) the @(?: using the @)?"):
            self._change(changed[2], _GAINED[changed[1]], appliance=changed[3])
        elif vessel := said(r"This is a normal @\. In it, you see ([^.]*)"):
            self.inside |= {self._see(name): vessel[1] for name in _names(vessel[2])}
        elif cold := said("This is a (?:cold|cool)[a-z ]*? @"):
            self.states[self._see(cold[1])].add("cool")  # the one state an object can start in

    def _reach(self, place: str) -> Place:
        if place not in self.here:
            self.here.append(place)
        return self.places[place]

    def _see(self, item: str) -> str:
        self.states.setdefault(item, set())
        return item

    def _search(self, name: str, listing: str) -> Place:
        place = self._reach(name)
        place.searched = True
        place.objects = {self._see(item) for item in _names(listing)}
        return place

    def _change(self, item: str, state: str, appliance: str | None) -> None:
        states = self.states[self._see(item)]
        states.add(state)
        states.discard(_OPPOSITE.get(state, ""))
        if appliance:
            self._reach(appliance)
        elif self.here and not self._places_of(item):
            self.near[item] = self.here[0]

    def _places_of(self, item: str) -> list[str]:
        """The game lists some objects in several receptacles; taking one clears only one."""
        return _ordered(name for name, place in self.places.items() if item in place.objects)

    # Putting it into words

    def track(self, query: str) -> str:
        query = query.lower().strip(" \t\n\"'`[]().")
        if query in ("", "world"):
            return self._world()
        answers = [self._answer(part.strip()) for part in re.split(r",| and ", query)]
        return "\n".join(dict.fromkeys(line for lines in answers for line in lines))

    def _answer(self, query: str) -> list[str]:
        places, items = _matches(query, self.places), _matches(query, self.states)
        lines = [self._object_line(item) for item in items] + self._place_lines(places)
        if not lines:
            return [f"No {query!r} seen so far.", *self._unsearched(self.places)]
        if items and not re.search(r"\d", query):
            lines += self._unsearched(self.places)  # where more of the kind may be
        return lines

    def _world(self) -> str:
        at = self.here[0] if self.here else "the middle of the room"
        beside = f" (also in reach: {', '.join(self.here[1:])})" if self.here[1:] else ""
        elsewhere = [
            self._object_line(item)
            for item in _ordered({*self.inside, *self.near})
            if item != self.holding and not self._places_of(item)
        ]
        holding = self._object(self.holding) if self.holding else "nothing"
        lines = [f"At: {at}{beside}", f"Holding: {holding}", *elsewhere]
        return "\n".join(lines + self._place_lines(self.places))

    def _object(self, item: str) -> str:
        states = sorted(self.states[item])
        return f"{item} ({', '.join(states)})" if states else item

    def _object_line(self, item: str) -> str:
        where = ["in hand"] if item == self.holding else []
        if places := self._places_of(item):
            where.append(f"at {', '.join(name + self._door(name) for name in places)}")
        if item in self.inside:
            where.append(f"inside {self.inside[item]}")
        if item in self.near and not where:
            where.append(f"near {self.near[item]}")
        return f"{self._object(item)}: {'; also '.join(where)}"

    def _door(self, place: str) -> str:
        return {True: " (open)", False: " (closed)", None: ""}[self.places[place].open]

    def _place_lines(self, names: Collection[str]) -> list[str]:
        lines, empty = [], []
        for name in _ordered(names):
            place = self.places[name]
            if place.objects:
                objects = ", ".join(map(self._object, _ordered(place.objects)))
                lines.append(f"{name}{self._door(name)}: {objects}")
            elif place.searched:
                empty.append(name)
        return lines + self._summary("Empty", empty) + self._unsearched(names)

    def _unsearched(self, names: Iterable[str]) -> list[str]:
        return self._summary("Not searched", [n for n in names if not self.places[n].searched])

    def _summary(self, label: str, names: list[str]) -> list[str]:
        """One line such as "Empty: cabinet 1, 2 (open); shelf 3", or none."""
        kinds = defaultdict(list)
        for name in _ordered(names):
            kind, number = name.split()
            kinds[kind].append(number + self._door(name))
        groups = "; ".join(f"{kind} {', '.join(numbers)}" for kind, numbers in kinds.items())
        return [f"{label}: {groups}"] if names else []


def _names(text: str) -> list[str]:
    return re.findall(_NAME, text)


def _ordered(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name.split()[0], int(name.split()[1])))


def _matches(query: str, names: Iterable[str]) -> list[str]:
    """The names that a query mentions: "mug 1", "mugs", "alarm clock", "where is mug 2"."""

    def mentioned(name: str) -> bool:
        kind, number = name.split()
        spelling = "[ _]?".join(kind)
        return bool(re.search(rf"\b{spelling}(e?s)?([ _]?{number}\b|\b(?! ?\d))", query))

    return _ordered(filter(mentioned, names))
