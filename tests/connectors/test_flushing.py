"""When the rows of hidden states are written."""

import asyncio
import collections

import pytest

from monoserve.connectors.hidden.record import FlushScheduler

POOL = 32768


class Counting:
    def __init__(self, flushed):
        self.flush = lambda: flushed.append(self)


@pytest.mark.parametrize("streams", [1, 256, 1024])
def test_requests_that_decode_in_step_take_turns_and_none_is_left_behind(streams):
    async def main():
        scheduler, flushed = FlushScheduler(POOL, lambda: 0), []
        records, last, per_step = [Counting(flushed) for _ in range(streams)], collections.Counter(), []
        for step in range(200):
            for record in records:
                scheduler.received(record, 1)
                assert (step - last[record]) * streams < POOL / 2
            last.update({record: step - last[record] for record in flushed})
            per_step.append(len(flushed))
            flushed.clear()
        assert 0 < max(per_step) <= streams / 8 + 1
        while set(flushed) | {record for record in records if last[record] == 199} != set(records):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(main(), 60))
