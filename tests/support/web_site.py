"""A web server on loopback, which serves a folder, git repositories and fixed answers."""

import os
import subprocess
import threading
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from site_network import serve_tls


class WebSite(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), lambda *given: Handler(*given, directory=folder))
        self.port, self.seen = self.server_address[1], []
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        self.routes = {"/": lambda handler: handler.answer(b"the page\n")}
        if tls:
            serve_tls(self, tls)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def page(self, path, body=b"", status=200, **headers):
        self.routes[path] = lambda handler: handler.answer(body, status, **headers)
        return self.url + path

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.server.seen.append((self.path, dict(self.headers)))
        with suppress(ConnectionError):
            if ".git/" in self.path:
                return self.git()
            self.server.routes.get(self.path, SimpleHTTPRequestHandler.do_GET)(self)

    do_POST = do_GET

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = iter(lambda: self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2], b"")
        return b"".join(chunks)

    def git(self):
        path, _, query = self.path.partition("?")
        env = {"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": self.directory}
        env |= {"GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path, "QUERY_STRING": query}
        env |= {"REQUEST_METHOD": self.command, "CONTENT_TYPE": self.headers["Content-Type"] or ""}
        said = subprocess.check_output(["git", "http-backend"], input=self.body(), env=env)
        head, _, body = said.partition(b"\r\n\r\n")
        self.answer(body, **dict(line.split(": ", 1) for line in head.decode().splitlines()))

    def log_message(self, *_):
        pass
