"""A web server on loopback that serves files well and badly."""

import gzip
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

SECRET = "what the host wrote"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, dict(self.headers)))
        kind, _, rest = self.path[1:].partition("/")
        with suppress(ConnectionError):
            if kind == "to":
                self._send(302, b"", Location=unquote(rest), **{"Set-Cookie": "session=1"})
            elif kind == "loop":
                self._send(307, b"", Location="/loop")
            elif kind == "zipped":
                self._send(200, gzip.compress(bytes(int(rest)), 1), **{"Content-Encoding": "gzip"})
            elif kind == "endless":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
                while True:
                    self.wfile.write(b"10000\r\n" + bytes(2**16) + b"\r\n")
            elif kind in ("short", "silent"):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\nabc" % int(rest))
                self.rfile.read(kind == "silent")  # which returns when the client hangs up
            elif kind == "garbled":
                self.wfile.write(f"{SECRET}\r\n\r\n".encode())
            elif kind in self.server.files:
                self._send(200, self.server.files[kind])
            else:
                self._send(404, SECRET.encode())

    def _send(self, status, body, **headers):
        self.send_response(status, SECRET)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def file_host(files, address="127.0.0.1"):
    """Yields a server with its `port`, its `url`, and the requests that it has `seen`."""
    with ThreadingHTTPServer((address, 0), _Handler) as server:
        server.files, server.seen, server.port = files, [], server.server_address[1]
        server.url = f"http://{address}:{server.port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
