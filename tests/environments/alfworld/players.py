"""Players for tests and benchmarks. They read the simulation's true state.

Each is a generator of commands, and expects its last command to have been played before it is
asked for the next.
"""

from collections import defaultdict

from metaharness.environments.alfworld.simulation import KNIVES, TREATMENTS


def expert(world):
    """Wins from any state in which the game can be won, and then stops."""
    goal = world.game.goal
    if world.won:
        return
    if goal.task_type == "look_at_obj_in_light":
        lamp = next(item for item in _of_type(world, goal.target) if _places(world, item))
        yield from _fetch(world, _of_type(world, goal.item))
        yield from _reach(world, _places(world, lamp)[0])
        yield f"use {lamp}"
        return
    target = _of_type(world, goal.target, among=world.sites)[0]
    verb = goal.task_type.split("_")[1]
    for _ in range(2):
        placed = set(filter(world.wanted, world.contents[target]))
        yield from _fetch(world, [i for i in _of_type(world, goal.item) if i not in placed])
        if verb in TREATMENTS:
            yield from _treat(world, verb)
        yield from _deliver(world, target)
        if world.won:
            return


def explorer(world, rng):
    """Never stops: mixes errands, random and mistyped commands, and spells of expert play."""
    while True:
        roll = rng.random()
        if roll < 0.04:
            yield from expert(world)
        elif roll < 0.22:
            yield from _errand(world, rng)
        elif roll < 0.34:
            yield _mistyped(world, rng)
        else:
            yield _random(world, rng)


def _random(world, rng):
    """Draws the verb first, or nearly every command would be `go to`."""
    by_verb = defaultdict(list)
    for command in world.admissible:
        by_verb[command.split()[0]].append(command)
    return rng.choice(rng.choice(list(by_verb.values())))


def _mistyped(world, rng):
    command = _random(world, rng)
    item, place = rng.choice(sorted(world.types)), rng.choice(list(world.sites))
    near = rng.choice(world.nearby or [place])
    seen = rng.choice(sorted(world.contents[near]) or [item])
    held = world.held or seen
    return rng.choice(
        [
            *(command.upper(), command.capitalize(), command.replace(" ", "  ", 1)),
            *(f" {command}\t\n", f"{command}.", command[:-1], "", "help"),
            *(f"go to {near}", f"open {place}", f"close {near}", f"use {seen}"),
            *(f"examine {seen}", f"examine {place}", f"take {seen} from {near}"),
            *(f"move {held} to {near}", f"put {held} in/on {near}", f"put {held} in {near}"),
            *(f"{verb} {held} with {near}" for verb in TREATMENTS),
            f"slice {seen} with {held}",
        ]
    )


def _errand(world, rng):
    """Takes an object through some states, looks at it in each, and leaves it somewhere."""
    items = [i for i in sorted(world.traits["pickupable"]) if _places(world, i)]
    food = [item for item in items if item in world.traits["sliceable"]]
    knives = [item for item in items if world.types[item] in KNIVES]
    if not items:
        return
    item = rng.choice(food if food and rng.random() < 0.6 else items)
    if item in food and knives and rng.random() < 0.6:
        yield from _fetch(world, knives)
        yield from _reach(world, _places(world, item)[0])
        yield f"slice {item} with {world.held}"
    yield from _fetch(world, [item])
    if world.held != item:
        return
    yield f"examine {item}"
    for verb in rng.sample(list(TREATMENTS), rng.randint(0, 3)):
        if item in world.traits[TREATMENTS[verb][0]] and _appliances(world, verb):
            yield from _treat(world, verb)
            yield f"examine {item}"
    homes = _homes(world)
    if homes := [place for place in homes if place in world.nearby] or homes:
        yield from _deliver(world, rng.choice(homes))
        yield "look"


def _fetch(world, items):
    """Ends with one of the items in hand, unless the hand cannot be emptied."""
    if world.held in items:
        return
    if world.held and (homes := _homes(world)):
        yield from _deliver(world, homes[0])
    for item in items:
        if item in world.traits["pickupable"] and (places := _places(world, item)):
            yield from _reach(world, places[0], inside=True)
            yield f"take {item} from {places[0]}"
            return


def _treat(world, verb):
    appliance = _appliances(world, verb)[0]
    yield from _reach(world, appliance)
    yield f"{verb} {world.held} with {appliance}"


def _deliver(world, place):
    yield from _reach(world, place, inside=True)
    yield world.game.wording.put.format(o=world.held, r=place)


def _reach(world, place, inside=False):
    if place not in world.nearby:
        yield f"go to {place}"
    if inside and world.closed(place):
        yield f"open {place}"


def _of_type(world, kind, among=None):
    return [name for name in among or world.types if world.types[name] == kind]


def _places(world, item):
    return [place for place in world.sites if item in world.contents[place]]


def _homes(world):
    return [p for p in world.sites if (world.types[p], world.types[world.held]) in world.fits]


def _appliances(world, verb):
    return [place for place in world.sites if world.types[place] in TREATMENTS[verb][1]]
