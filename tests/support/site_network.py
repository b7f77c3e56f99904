"""A site's network on loopback: a proxy that alone knows the `.test` names, and an authority."""

import base64
import select
import socket
import ssl
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit


def tls_context(authority, *names):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*names).configure_cert(context)
    return context


def serve_tls(server, context):
    accept = server.get_request

    def get_request():
        connection, peer = accept()
        return context.wrap_socket(connection, server_side=True), peer

    server.get_request = get_request
    return server


class SiteProxy(ThreadingTCPServer):
    """Speaks HTTP and SOCKS5. Whatever host is asked for, it connects to that port on loopback."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.hosts = set()
        self.login = None  # b"user:password"
        self.answer = None  # bytes to send in place of any service
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseRequestHandler):
    def handle(self):
        with suppress(OSError):
            first = self.request.recv(65536)
            if self.server.answer is not None:
                self.request.sendall(self.server.answer)
                self.request.shutdown(socket.SHUT_WR)
                while self.request.recv(65536):
                    pass
            elif first:
                self.socks() if first[0] == 5 else self.http(first)

    def socks(self):
        client, login = self.request, self.server.login
        client.sendall(b"\5\2" if login else b"\5\0")
        if login:
            given = client.recv(600)
            size = given[1] if given else 0
            if given[2 : 2 + size] + b":" + given[3 + size :] != login:
                return client.sendall(b"\1\1")
            client.sendall(b"\1\0")
        asked = client.recv(600)
        client.sendall(b"\5\0\0\1" + bytes(6))
        self.relay(asked[5:-2].decode(), int.from_bytes(asked[-2:]))

    def http(self, head):
        method, target, _ = head.decode("latin-1").split(" ", 2)
        if self.server.login and base64.b64encode(self.server.login) not in head:
            return self.request.sendall(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        if method == "CONNECT":
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            return self.relay(url.hostname, url.port)
        self.relay(url.hostname, url.port, head, origin=f" http://{url.netloc}/".encode())

    def relay(self, host, port, head=b"", origin=b" /"):
        self.server.hosts.add(host)
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            upstream.sendall(head.replace(origin, b" /"))
            other = {self.request: upstream, upstream: self.request}
            while True:
                for source in select.select(list(other), [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    other[source].sendall(data.replace(origin, b" /"))
