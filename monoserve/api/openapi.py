from aiohttp import web


async def document(http: web.Request) -> web.StreamResponse:
    raise web.HTTPNotImplemented
