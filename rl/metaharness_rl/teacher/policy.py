"""The teacher as policy. It sweeps the room kind by kind, from the highest number down."""

from collections.abc import Iterator
from random import Random

from metaharness_rl.teacher.scene import Scene

APPLIANCES = {"clean": "sinkbasin 1", "heat": "microwave 1", "cool": "fridge 1"}
SLIPS = 0.04  # of its turns, so that a student also sees how to recover


def act(scene: Scene, random: Random) -> str:
    if random.random() < SLIPS:
        return _slip(scene, random)
    command = _command(scene)
    if scene.plan is not None:
        for action, chance in _meta_actions(scene, command):
            if action.split()[0] not in scene.asked and random.random() < chance:
                return action
    return command


def _command(scene: Scene) -> str:
    here, held = scene.here, scene.held
    if scene.failed and scene.verb == "go" and here:
        return f"examine {here}"  # the game refuses the way to a place that is already in reach
    if held and _kind(held) != scene.thing and here and not scene.failed:
        return f"open {here}" if scene.closed else f"move {held} to {here}"
    if held and _kind(held) == scene.thing and not scene.lamp:
        return _deliver(scene)
    if scene.failed and scene.verb == "take" and held is None and not scene.lamp:
        return "inventory"
    if not scene.failed:
        if scene.closed:
            return f"open {here}"
        delivered = scene.pair and here == f"{scene.target} 1"
        if (thing := _visible(scene, scene.thing)) and not (_has_thing(scene) or delivered):
            return f"take {thing} from {here}"
    if scene.lamp and not scene.lit and (lamp := _visible(scene, scene.target)):
        return f"use {lamp}"
    return f"go to {_next_place(scene)}"


def _deliver(scene: Scene) -> str:
    treating = scene.treatment and not scene.treated
    place = APPLIANCES[scene.treatment] if treating else f"{scene.target} 1"
    if scene.here != place:
        return f"go to {place}"
    if treating:
        return f"{scene.treatment} {scene.held} with {place}"
    if scene.failed and scene.verb == "move":
        return f"examine {place}"
    return f"open {place}" if scene.closed else f"move {scene.held} to {place}"


def _next_place(scene: Scene) -> str:
    order = list(scene.room) if scene.recalled else sorted(scene.room, key=_common_sense)
    if place := scene.seen.get(_sought(scene)):
        return place
    for kind in order:
        if kind in scene.unsearched:
            return f"{kind} {scene.unsearched[kind]}"
    if scene.verb == "move" and scene.source and scene.source != scene.here:
        return scene.source  # for the second of a pair
    kind, _, number = scene.here.partition(" ")
    afresh = scene.verb in ("take", "move") and not scene.failed
    if kind not in order or afresh or ("recall" in scene.asked and scene.recalled):
        kind = order[0]
    elif int(number) > 1:
        return f"{kind} {min(int(number) - 1, scene.room[kind])}"
    else:
        kind = order[(order.index(kind) + 1) % len(order)]
    return f"{kind} {scene.room[kind]}"


def _common_sense(kind: str) -> int:
    """Tables first, as they hold the most. Cabinets and drawers last: each must be opened."""
    if kind.endswith(("table", "top", "desk", "dresser")):
        return 0
    return 2 if kind in ("cabinet", "drawer") else 1


def _meta_actions(scene: Scene, command: str) -> Iterator[tuple[str, float]]:
    """Those that make sense before this command, each with its chance. None is a must."""
    worked = "" if scene.failed else scene.verb
    if worked == "take":
        yield f"note {_kind(scene.held or '')} {_kind(scene.here)}", 0.6
    if command.startswith("use"):
        yield f"note {scene.target} {_kind(scene.here)}", 0.6
    # A tiny student is slow to learn to pick the goal's thing out of a list, and Belief does that.
    listed = worked in ("go", "open", "examine") and scene.visible and not _has_thing(scene)
    if listed or (scene.failed and scene.verb == "take"):
        yield "track", 0.85
    if (listed and "track" not in scene.asked) or not command.startswith("go"):
        return
    searching = scene.lamp or not scene.held
    if not scene.verb or worked in ("take", "move", scene.treatment or "take"):
        step = scene.treatment if scene.treatment and not scene.treated else "place"
        yield f"commit find {_sought(scene)}" if searching else f"commit {step} {scene.thing}", 0.6
    if searching and scene.recalled != _sought(scene):
        yield f"recall {_sought(scene)}", 0.8
    if scene.verb:
        yield "track", 0.7 if searching and worked in ("take", "move") else 0.2


def _slip(scene: Scene, random: Random) -> str:
    """What a student gets wrong: the place, its number, or the thing."""
    if scene.visible and not scene.held and random.random() < 0.6:
        things = [random.choice(scene.visible), f"{scene.thing} {random.randint(1, 3)}"]
        return f"take {random.choice(things)} from {scene.here}"
    kind = random.choice(list(scene.room))
    return f"go to {kind} {random.randint(1, scene.room[kind] + (random.random() < 0.3))}"


def _has_thing(scene: Scene) -> bool:
    if scene.held is None:
        return scene.lamp and scene.plan == f"find {scene.target}"
    return bool(scene.held)


def _sought(scene: Scene) -> str:
    return scene.target if scene.lamp and _has_thing(scene) else scene.thing


def _visible(scene: Scene, kind: str) -> str:
    return next((name for name in scene.visible if _kind(name) == kind), "")


def _kind(name: str) -> str:
    return name.partition(" ")[0]
