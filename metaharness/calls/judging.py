"""Has the model in the role of `grader` give a grade that an environment has referred to it."""

import re

from metaharness.calls.caller import Caller
from metaharness.errors import BadRequest, MachineError, Unavailable
from metaharness.types import GRADER, Grade, Message, Referral, Request

ATTEMPTS = 2  # paid ones, each time that an episode is graded
VERDICT = re.compile(r"^\W*score\W*?:[\s*]*([01](?:\.\d+)?|\.\d+)[\s*.`]*\Z", re.I | re.M)


async def settled(grade: Grade, caller: Caller) -> Grade:
    """The verdict is the reply's last line, so that a score which it quotes is not taken for it."""
    if not isinstance(grade, Referral):
        return grade
    paid, request = 0, Request((Message("user", grade.prompt),), role=GRADER)
    while paid < ATTEMPTS:
        try:
            recorded, reused = await caller.for_host(request)
        except (BadRequest, Unavailable) as error:
            raise MachineError(f"The grader gave no reply: {error}") from error
        text = recorded.reply.text.rpartition("</think>")[2].strip()
        if (verdict := VERDICT.search(text)) and float(verdict[1]) <= 1:
            return Grade(float(verdict[1]), text, grade.label)
        paid += not reused
    raise MachineError(f"The grader's reply does not end with a score from 0 to 1: {text[-200:]}")
