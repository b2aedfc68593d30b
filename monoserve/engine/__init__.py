"""The asynchronous face of the scheduler and the executor, and the loops that drive them."""

from monoserve.engine.loops import EngineLoop, Steps

__all__ = ["EngineLoop", "Steps"]
