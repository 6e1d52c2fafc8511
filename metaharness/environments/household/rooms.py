"""What a generated room may hold."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Item:
    traits: str  # PDDL predicates
    homes: str  # the kinds of receptacle that can hold it


@dataclass(frozen=True)
class Room:
    furniture: dict[str, int]  # kind -> the most there can be; there is always one
    items: dict[str, Item]
    lamp_stands: str = ""  # the kinds of receptacle that its lamp may stand on


OPENABLE = {"cabinet", "drawer", "fridge", "microwave", "safe"}

_PRODUCE = Item(
    "cleanable heatable coolable sliceable", "countertop diningtable fridge garbagecan microwave"
)
_DISH = Item(
    "cleanable heatable coolable isReceptacleObject",
    "cabinet countertop diningtable fridge microwave shelf sinkbasin",
)
_COOKWARE = Item(
    "cleanable coolable isReceptacleObject", "cabinet countertop diningtable sinkbasin stoveburner"
)
_CUTLERY = Item("cleanable", "countertop diningtable drawer sinkbasin")
_SEASONING = Item("", "cabinet countertop diningtable drawer shelf")

KITCHEN = Room(
    dict.fromkeys(("diningtable", "fridge", "garbagecan", "microwave", "sinkbasin"), 1)
    | {"cabinet": 5, "countertop": 2, "drawer": 3, "shelf": 2, "stoveburner": 2},
    dict.fromkeys(("apple", "potato", "tomato"), _PRODUCE)
    | dict.fromkeys(("cup", "mug", "plate"), _DISH)
    | dict.fromkeys(("pan", "pot"), _COOKWARE)
    | dict.fromkeys(("fork", "knife", "spoon"), _CUTLERY)
    | dict.fromkeys(("peppershaker", "saltshaker"), _SEASONING)
    | {
        "bread": Item("heatable coolable sliceable", "countertop diningtable fridge"),
        "egg": Item("cleanable heatable coolable", "countertop fridge garbagecan sinkbasin"),
        "lettuce": Item("cleanable coolable sliceable", "countertop diningtable fridge"),
    },
)

BATHROOM = Room(
    dict.fromkeys(("bathtubbasin", "countertop", "garbagecan", "sinkbasin", "toilet"), 1)
    | {"cabinet": 4, "drawer": 2, "shelf": 2, "towelholder": 1},
    dict.fromkeys(
        ("cloth", "dishsponge", "soapbar"),
        Item("cleanable", "bathtubbasin cabinet countertop drawer sinkbasin toilet"),
    )
    | dict.fromkeys(
        ("candle", "soapbottle", "spraybottle", "toiletpaper"),
        Item("", "cabinet countertop drawer garbagecan shelf toilet"),
    )
    | {"towel": Item("", "bathtubbasin shelf towelholder")},
)

BEDROOM = Room(
    dict.fromkeys(("bed", "desk", "dresser", "garbagecan", "safe"), 1)
    | {"drawer": 4, "shelf": 3, "sidetable": 2},
    dict.fromkeys(("book", "cellphone", "laptop"), Item("", "bed desk dresser sidetable"))
    | dict.fromkeys(("pen", "pencil"), Item("", "desk drawer garbagecan shelf sidetable"))
    | dict.fromkeys(("cd", "creditcard", "keychain"), Item("", "desk drawer dresser safe shelf"))
    | {"alarmclock": Item("", "desk dresser shelf sidetable")},
    lamp_stands="desk dresser sidetable",
)

LIVING_ROOM = Room(
    dict.fromkeys(("coffeetable", "garbagecan", "sofa"), 1)
    | {"armchair": 2, "cabinet": 3, "drawer": 3, "shelf": 3, "sidetable": 2},
    dict.fromkeys(("newspaper", "remotecontrol"), Item("", "armchair coffeetable drawer sofa"))
    | dict.fromkeys(("statue", "vase"), Item("", "cabinet coffeetable shelf sidetable"))
    | dict.fromkeys(("keychain", "watch"), Item("", "coffeetable drawer shelf sidetable"))
    | {
        "pillow": Item("", "armchair sofa"),
        "tissuebox": Item("", "cabinet drawer garbagecan sidetable"),
    },
    lamp_stands="shelf sidetable",
)

ROOMS = (KITCHEN, BATHROOM, BEDROOM, LIVING_ROOM)
