"""POST /v1/completions/render and /v1/chat/completions/render: the tokens that those routes would run."""

from aiohttp import web

from monoserve.api.caller import CALLER
from monoserve.api.chat import ChatJob
from monoserve.api.completions import CompletionJob
from monoserve.api.encoding import TOKEN_ID_BYTES, Json, LazyList, encode
from monoserve.api.job import Job, in_words
from monoserve.api.wire import ChatBody, CompletionBody


async def completions(http: web.Request) -> web.StreamResponse:
    caller = http[CALLER]
    rendered, size = await caller.read(CompletionBody, lambda body: _render(CompletionJob(caller, body)))
    return await caller.reply(lambda: LazyList(rendered, dict, batch=1), size)


async def chat(http: web.Request) -> web.StreamResponse:
    caller = http[CALLER]
    rendered, size = await caller.read(ChatBody, lambda body: _render(ChatJob(caller, body)))
    return await caller.reply(lambda: rendered[0], size)


def _render(job: Job) -> tuple[list[Json], int]:
    """Returns the rendered prompts and the reply's size.

    A prompt need not fit the context, because another server may run it.
    """
    with in_words(job.own_words):
        prompts = job.tokenize(job.room(must_fit=False))
    for prompt in prompts:
        job.model.engine.admission.check_prompt(prompt, job.prompt_field)
    shared = {"request_id": job.envelope["id"], "model": job.envelope["model"], "priority": job.priority}
    shared["cache_salt"] = job.body.cache_salt or None
    size = len(prompts) * len(encode(shared)) + TOKEN_ID_BYTES * sum(map(len, prompts))
    return [shared | {"token_ids": LazyList(prompt)} for prompt in prompts], size
