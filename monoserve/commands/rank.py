"""Assembles a rank other than 0. It has a share of the model, and the parts of connectors that touch its pages."""

import socket
from contextlib import ExitStack
from typing import NoReturn

from monoserve.connectors.host_tier import HostPages
from monoserve.connectors.nixl.agents import RankAgent
from monoserve.core.settings import SourceSettings
from monoserve.observe.recorders import RankRecorder
from monoserve.ranks.answering import Answerer, in_line
from monoserve.runner.parallel.build import Setup, build_other_rank


class Rank:
    def __init__(self, answerer: Answerer, rank: int, source: SourceSettings, host: str) -> None:
        self._answerer, self._rank, self._source, self._host = answerer, rank, source, host
        self._memory = ExitStack()  # never closed, since the process ends with its work

    @in_line
    def ping(self) -> None:
        pass

    def build(self, setup: Setup) -> None:
        offer = self._answerer.offer
        executor = build_other_rank(setup, self._rank, self._source, self._host, self._answerer, self._memory)
        offer("recorder", RankRecorder(self._rank, executor.device.type == "cuda", executor.synchronize))
        offer("host_tier", HostPages(executor.pool))
        for role in ("producer", "consumer"):
            offer(role, RankAgent(executor.pool, self._rank, self._host))


def run_rank(link: socket.socket, rank: int, source: SourceSettings, host: str) -> NoReturn:
    answerer = Answerer(link, rank)
    answerer.offer("rank", Rank(answerer, rank, source, host))
    answerer.run()
