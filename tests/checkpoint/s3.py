"""moto's S3 server on loopback, behind a relay that acts when an upload is under way."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

from tests.checkpoint.stores import SECRET

ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",  # A request that has lost its options must not go to Amazon.
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_MAX_ATTEMPTS": "1",  # Else botocore's retries would hide accel's.
    "NO_PROXY": "127.0.0.1",
}


def options(port):
    return {"key": "dummy-key", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.start()

    def start(self):
        import s3fs

        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while True:
            assert self.process.poll() is None, "moto did not start"
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                break
            time.sleep(0.1)
        self.fs = s3fs.S3FileSystem(**options(self.port), use_listings_cache=False, skip_instance_cache=True)
        self.fs.mkdir("bucket")

    def kill(self):
        self.process.kill()
        self.process.wait()


class Relay:
    """Calls `action` once, after a megabyte of an upload whose name has `name` in it, and cuts that connection."""

    def __init__(self, server, name, action):
        self.server, self.name, self.action = server, name.encode(), action
        self.has_acted, self.acting = False, threading.Lock()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.options = options(self.listener.getsockname()[1])
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self.serve, args=self.listener.accept()[:1], daemon=True).start()

    def serve(self, client):
        with self.acting:  # A server that restarts is not ready before it has its bucket.
            pass
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as server:
            threading.Thread(target=self.copy, args=(server, client), daemon=True).start()
            self.copy(client, server)

    def copy(self, source, target):
        sent = None
        with suppress(OSError):
            while data := source.recv(2**16):
                if data.startswith((b"PUT /", b"GET /", b"HEAD /", b"POST /")):
                    sent = 0 if data.startswith(b"PUT") and self.name in data.partition(b"\r\n")[0] else None
                target.sendall(data)
                if sent is not None and (sent := sent + len(data)) > 2**20 and not self.has_acted:
                    self.has_acted = True
                    with self.acting:
                        self.action()
                    break
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
