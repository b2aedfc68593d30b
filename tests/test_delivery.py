import asyncio
import time

from monoserve.core.outputs import Delta
from monoserve.engine.delivery import Courier, Mailbox


def test_the_engine_gets_a_turn_before_all_readers_have_and_the_late_ones_get_both_steps():
    taken = []

    async def read(number, mailbox):
        while True:
            taken.append((number, len(await mailbox.take())))
            time.sleep(0.0001)  # noqa: ASYNC251 - stands for writing a chunk

    async def main():
        courier, mailboxes = Courier(), [Mailbox() for _ in range(200)]
        readers = [asyncio.create_task(read(*pair)) for pair in enumerate(mailboxes)]
        for step in range(2):
            for number, mailbox in enumerate(mailboxes):
                mailbox.deltas.append((0, Delta((step,))))
                courier.post(mailbox, urgent=(step, number) == (0, 150))
            for _ in range(4):
                await asyncio.sleep(0)
            assert 0 < len(taken) < 100
        while any(mailbox.deltas for mailbox in mailboxes):  # noqa: ASYNC110
            await asyncio.sleep(0)
        for reader in readers:
            reader.cancel()

    asyncio.run(main())
    assert taken[0] == (150, 1)
    assert (199, 2) in taken
    assert sum(count for _, count in taken) == 400
