from aiohttp import web


async def create(http: web.Request) -> web.StreamResponse:
    raise web.HTTPNotImplemented


async def retrieve(http: web.Request) -> web.StreamResponse:
    raise web.HTTPNotImplemented


async def delete(http: web.Request) -> web.StreamResponse:
    raise web.HTTPNotImplemented
