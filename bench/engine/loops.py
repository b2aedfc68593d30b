"""Engine loops that benchmarks give to their servers with --engine-loop."""

from monoserve.core.plan import Plan
from monoserve.engine.engine import Engine
from monoserve.engine.loops import OverlapLoop, Steps
from monoserve.runner.executor import Launched


class WholeLastLayer(OverlapLoop):
    """A fair baseline for saving hidden states: runs the last layer for every token, but copies nothing."""

    async def run(self, steps: Steps) -> None:
        assert isinstance(steps, Engine)
        executor, launch = steps.executor, steps.launch

        def launch_and_finish(plan: Plan) -> Launched:
            launched = launch(plan)
            executor._streams.compute.run(lambda: executor._worker.model.finish_all(sum(plan.num_tokens)))
            return launched

        steps.launch = launch_and_finish  # type: ignore[method-assign]
        await super().run(steps)


class SleepingLoop:
    """The default loop, but it sleeps until a step finishes. Polling would count the device's time as the host's."""

    async def run(self, steps: Steps) -> None:
        await OverlapLoop().run(_SleepingSteps(steps))


class _SleepingSteps:
    def __init__(self, steps: Steps) -> None:
        self.wait_for_work, self.plan, self.launch = steps.wait_for_work, steps.plan, steps.launch
        self.num_stages, self._commit = steps.num_stages, steps.commit

    async def commit(self, launched: Launched) -> None:
        if not launched.masked:
            await launched.landed.wait()
        await self._commit(launched)
