"""Gives a job's requests their compiled grammar."""

import asyncio

from monoserve.api.job import Job, in_words


async def compile_grammar(job: Job) -> None:
    if not job.grammar:
        return
    if not (compiling := job.model.grammars.submit(job.grammar)).done():
        compiled = asyncio.wrap_future(compiling)
        compiled.add_done_callback(asyncio.Future.exception)  # or asyncio would log it, if this client has left
        await asyncio.wait([compiled])  # which never cancels it
    with in_words(job.own_words):
        job.requests = job.model.engine.admission.constrain(job.requests, job.grammar.wait_for(compiling))
