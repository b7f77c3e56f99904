"""A reverse proxy on loopback that records what passes, and can be slow, silent or wrong."""

import contextlib
import http.client
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_HOP_BY_HOP = ("connection", "content-length", "transfer-encoding")


@dataclass
class Exchange:
    method: str
    path: str
    request: bytes
    status: int
    headers: dict
    body: bytes


class Proxy(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.url = upstream_port, f"http://127.0.0.1:{self.server_port}"
        self.exchanges = []
        self.prepare = lambda request: request  # gives the body that the server gets
        self.rewrite = lambda exchange: None  # called once the server has answered
        self.rate = None  # in bytes a second, for the body of each request and response
        self.moved = 0  # bytes of those bodies
        self.flowing = threading.Event()  # while it is clear, connections stay open and idle
        self.flowing.set()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def paced(self, size):
        """The pieces of a body of this size, each when it is due."""
        for start in range(0, size, 16_384):
            end = min(start + 16_384, size)
            self.flowing.wait()
            if self.closing.wait((end - start) / self.rate if self.rate else 0):
                raise ConnectionError
            self.moved += end - start
            yield start, end


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError, http.client.HTTPException):  # either end may be cut off
            super().handle()

    def log_message(self, *args):
        pass

    def forward(self):
        proxy, size = self.server, int(self.headers.get("Content-Length", 0))
        proxy.flowing.wait()
        request = b"".join(self.rfile.read(end - start) for start, end in proxy.paced(size))
        if len(request) < size:
            raise ConnectionError
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)
        with contextlib.closing(upstream):
            body = proxy.prepare(request)
            sent = {k: v for k, v in self.headers.items() if k.lower() not in _HOP_BY_HOP}
            upstream.request(self.command, self.path, body, sent)
            response = upstream.getresponse()
            headers = {k.lower(): v for k, v in response.getheaders()}
            one = Exchange(self.command, self.path, request, response.status, headers, b"")
            one.body = response.read()
        proxy.rewrite(one)
        proxy.exchanges.append(one)
        self.send_response_only(one.status)
        for name in one.headers.keys() - _HOP_BY_HOP:
            self.send_header(name, one.headers[name])
        self.send_header("Content-Length", len(one.body))
        self.end_headers()
        for start, end in proxy.paced(len(one.body)):
            self.wfile.write(one.body[start:end])

    do_GET = do_POST = do_PUT = do_DELETE = forward
