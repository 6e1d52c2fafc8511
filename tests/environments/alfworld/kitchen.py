"""A small game, written out, with the oddities that real games have and generated ones lack."""

import msgspec
from msgspec.structs import replace

from metaharness.environments.alfworld.game import parse
from metaharness.environments.alfworld.simulation import Simulation
from metaharness.environments.household.generator import generate

PROBLEM = """(define (problem kitchen) (:domain alfred) (:objects)
(:init
 (atLocation agent1 loc_bar_a) ; loc 5
 (receptacleAtLocation Table_bar_a loc_bar_b) (receptacleType Table_bar_a TableType)
 (receptacleAtLocation Table_bar_b loc_bar_b) (receptacleType Table_bar_b TableType)
 (receptacleAtLocation Fridge_bar_a loc_bar_c) (receptacleType Fridge_bar_a FridgeType)
 (receptacleAtLocation Microwave_bar_a loc_bar_d) (receptacleType Microwave_bar_a MicrowaveType)
 (receptacleAtLocation Sink_bar_a_bar_SinkBasin loc_bar_e)
 (receptacleType Sink_bar_a_bar_SinkBasin SinkBasinType)
 (openable Fridge_bar_a) (openable Microwave_bar_a)
 (canContain TableType AppleType) (canContain TableType KnifeType) (canContain TableType MugType)
 (canContain SinkBasinType AppleType)
 (objectType Apple_bar_a AppleType) (pickupable Apple_bar_a) (sliceable Apple_bar_a)
 (cleanable Apple_bar_a) (heatable Apple_bar_a) (coolable Apple_bar_a)
 (inReceptacle Apple_bar_a Table_bar_b) (objectAtLocation Apple_bar_a loc_bar_b)
 (objectType Apple_bar_b AppleType) (pickupable Apple_bar_b) (sliceable Apple_bar_b)
 (isCool Apple_bar_b)
 (inReceptacle Apple_bar_b Fridge_bar_a) (objectAtLocation Apple_bar_b loc_bar_c)
 (objectType Knife_bar_a KnifeType) (pickupable Knife_bar_a)
 (inReceptacle Knife_bar_a Table_bar_a) (inReceptacle Knife_bar_a Table_bar_b)
 (objectType Mug_bar_a MugType) (pickupable Mug_bar_a) (isReceptacleObject Mug_bar_a)
 (inReceptacle Mug_bar_a Table_bar_b) (inReceptacleObject Spoon_bar_a Mug_bar_a)
 (objectType DeskLamp_bar_a DeskLampType) (toggleable DeskLamp_bar_a)
 (inReceptacle DeskLamp_bar_a Table_bar_a))
(:goal (exists (?o - object ?r - receptacle)
 (and (objectType ?o AppleType) (receptacleType ?r SinkBasinType) (inReceptacle ?o ?r)))))"""


def kitchen(grammar="current"):
    file = replace(generate("pick_and_place_simple", 0, grammar), pddl_problem=PROBLEM)
    return Simulation(parse(file, "kitchen"))


def write_game(task, folder, grammar="current"):
    """A generated game as a file, in the `current` or the `legacy` grammar."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "game.tw-pddl"
    path.write_bytes(msgspec.json.encode(generate(task.group, task.id, grammar)))
    return path
