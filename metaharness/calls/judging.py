"""Has the model in the role of `grader` give a grade that an environment has referred to it."""

import re

from metaharness.calls.caller import Calls
from metaharness.errors import BadRequest, MachineError, Unavailable
from metaharness.types import GRADER, Grade, Message, Referral, Request

VERDICT = re.compile(r"\bscore\W*?[:=][\s*`]*([01](?:\.\d+)?|\.\d+)(?: ?/ ?1)?[\s*.`]*\Z", re.I)


async def settled(grade: Grade, caller: Calls) -> Grade:
    """The verdict ends the reply, so that a score which it quotes is not taken for it."""
    if not isinstance(grade, Referral):
        return grade
    reused, request = True, Request((Message("user", grade.prompt),), role=GRADER)
    while reused:  # a recorded reply with no verdict is no reason to give up
        try:
            recorded, reused = await caller.for_host(request)
        except (BadRequest, Unavailable) as error:
            raise MachineError(f"The grader gave no reply: {error}") from error
        text = recorded.reply.text.rpartition("</think>")[2].strip()
        if (verdict := VERDICT.search(text)) and float(verdict[1]) <= 1:
            return Grade(float(verdict[1]), text, grade.label)
    raise MachineError(f"The grader's reply does not end with a score from 0 to 1: {text[-200:]}")
