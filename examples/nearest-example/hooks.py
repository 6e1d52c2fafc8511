async def run(state):
    for example in state.examples.nearest(state.goal, 1):
        await state.act(example.label)
