"""Gives a job's requests their compiled grammar."""

import asyncio

from monoserve.api.job import Job, in_words


async def compile_grammar(job: Job) -> None:
    """Attaches the compiled grammar to the job's requests.

    Cancelling this stops the compilation, unless another request is waiting for the same grammar.
    """
    if not job.grammar:
        return
    with in_words(job.own_words):
        if not (compiling := job.model.grammars.submit(job.grammar)).done():
            await asyncio.wrap_future(compiling)
        job.requests = job.model.engine.admission.constrain(job.requests, job.grammar.wait_for(compiling))
