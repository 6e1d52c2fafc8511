def before_finish(state, answer):
    """The first attempt to finish draws a checklist, and the second ends the episode."""
    return state.render("checklist.md.j2", goal=state.goal)
