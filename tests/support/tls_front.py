"""TLS in front of a plain gRPC server, as a hosted Temporal has. It records the request headers."""

import asyncio
import ssl
import threading
from contextlib import suppress

import hpack
import trustme

PREFACE_BYTES, HEADERS = 24, 1  # of HTTP/2: what a client sends first, and a frame's type


class TlsFront:
    def __init__(self, port, ca_file):
        self.headers, self._behind, self._loop = [], port, asyncio.new_event_loop()
        (ca := trustme.CA()).cert_pem.write_to_path(ca_file)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.set_alpn_protocols(["h2"])
        ca.issue_cert("127.0.0.1").configure_cert(context)
        starting = asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=context)
        self._server = self._loop.run_until_complete(starting)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)

    async def _serve(self, requests, client):
        replies, server = await asyncio.open_connection("127.0.0.1", self._behind)
        returning, decoder = asyncio.create_task(_copy(replies, client)), hpack.Decoder()
        with suppress(asyncio.IncompleteReadError, OSError):
            server.write(await requests.readexactly(PREFACE_BYTES))
            while head := await requests.readexactly(9):
                body = await requests.readexactly(int.from_bytes(head[:3]))
                if head[3] == HEADERS:
                    self.headers.append(dict(decoder.decode(body)))
                server.write(head + body)
        server.close()
        await returning


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()
