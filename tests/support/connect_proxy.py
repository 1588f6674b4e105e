"""An HTTP proxy on loopback that tunnels CONNECT requests for any host to loopback."""

import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ConnectProxy(ThreadingHTTPServer):
    """Requires the Proxy-Authorization header `authorization`, and records `targets`."""

    def __init__(self, authorization):
        super().__init__(("127.0.0.1", 0), _ConnectHandler)
        self.authorization, self.port, self.targets = authorization, self.server_port, set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _ConnectHandler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        is_authorized = self.headers["Proxy-Authorization"] == self.server.authorization
        self.send_response_only(200 if is_authorized else 407)
        self.end_headers()
        if not is_authorized:
            return
        self.server.targets.add(self.path)
        target = ("127.0.0.1", int(self.path.rpartition(":")[2]))
        with suppress(OSError), socket.create_connection(target) as upstream:
            peers = {upstream: self.connection, self.connection: upstream}
            while data := (source := select.select(peers, [], [])[0][0]).recv(1 << 16):
                peers[source].sendall(data)
