"""What NIXL and the links leave behind in a process that goes on."""

import asyncio
import logging
import os
import sys
import threading

import aiohttp
import pytest

from monoserve import LLM
from monoserve.connectors import StartupError
from monoserve.connectors.interfaces import LOOPBACK
from monoserve.connectors.nixl.library import import_nixl
from monoserve.connectors.nixl.link import Link
from monoserve.connectors.nixl.messages import LINK_PATH
from monoserve.core.settings import TransferSettings
from tests.checkpoints import random_tokens
from tests.servers import wait_until

SMALL = {"device": "cpu", "block_size": 16, "num_gpu_blocks_override": 64}


def agents():
    return {thread for thread in threading.enumerate() if thread.name == "nixl"}


def test_a_closed_llm_has_ended_its_agent_and_keeps_no_descriptor(start, tiny):
    producer, counts = start(kv_role="producer"), []
    for seed in range(2):  # the first also opens what the producer and the libraries keep
        before = agents()
        with LLM(tiny, prefill_peer=producer.url, **SMALL) as llm:
            llm.generate([random_tokens(300, seed)], use_tqdm=False)
            assert agents() - before
        assert agents() <= before
        counts.append(len(os.listdir("/proc/self/fd")))
    wait_until(lambda: len(os.listdir("/proc/self/fd")) <= counts[0])


def test_an_llm_that_cannot_start_ends_its_agent(tiny):
    before = agents()
    with pytest.raises(StartupError, match="could not start"):
        LLM(tiny, kv_role="consumer", connector="tests.connectors.test_extending:CannotStart", **SMALL)
    assert agents() <= before


def test_a_link_that_is_cancelled_before_it_has_run_leaves_no_task(start):
    """An LLM's close waits for every task."""
    producer = start(kv_role="producer")

    async def main():
        async with aiohttp.ClientSession() as session, session.ws_connect(producer.url + LINK_PATH) as socket:
            Link(producer.url, socket, hello=None, reader=None, timeout_s=1).task.cancel()
            await asyncio.sleep(0)
            others = asyncio.all_tasks() - {asyncio.current_task()}
            assert not (await asyncio.wait(others, timeout=30))[1]

    asyncio.run(main())


def test_importing_nixl_leaves_the_programs_logging_alone(tmp_path, monkeypatch, stack):
    import_nixl(False, TransferSettings(), LOOPBACK)
    for name, module in list(sys.modules.items()):  # so that its Python files run again
        if name.startswith("nixl") and module.__file__.endswith(".py"):
            monkeypatch.delitem(sys.modules, name)
    handler = logging.FileHandler(tmp_path / "log", "w")
    stack.callback(handler.close)
    import_nixl(False, TransferSettings(), LOOPBACK)
    handler.handle(logging.makeLogRecord({"msg": "afterwards"}))
    assert (tmp_path / "log").read_text() == "afterwards\n" and logging.raiseExceptions
