"""Engine loops as a user might write them."""

import asyncio

from monoserve.engine.loops import OverlapLoop


class DeepLoop(OverlapLoop):
    depth = 5


class SlowLoop:
    """Two steps in flight, at a pace that lets a test act in the middle of a request."""

    pause_s = 0.003

    async def run(self, steps):
        in_flight = []
        while True:
            while len(in_flight) < 2 and (plan := steps.plan()):
                in_flight.append(steps.launch(plan))
            if in_flight:
                await asyncio.sleep(self.pause_s)
                await steps.commit(in_flight.pop(0))
            else:
                await steps.wait_for_work()


class CrawlingLoop(SlowLoop):
    """A long request lasts for as long as a test needs it to."""

    pause_s = 0.03


class IdleLoop:
    async def run(self, steps):
        await asyncio.Event().wait()


class BrokenLoop:
    async def run(self, steps):
        await steps.wait_for_work()
        raise RuntimeError("broken on purpose")
