"""Engine loops as a user might write them."""

import asyncio

from monoserve.engine.loops import OverlapLoop


class DeepLoop(OverlapLoop):
    depth = 5


class IdleLoop:
    async def run(self, steps):
        await asyncio.Event().wait()


class BrokenLoop:
    async def run(self, steps):
        await steps.wait_for_work()
        raise RuntimeError("broken on purpose")
