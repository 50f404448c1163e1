"""moto's S3 on 127.0.0.1, behind a layer that records requests and injects faults.

    python -m tests.stores.server     # prints its port, and runs until its input ends

Ranks are other processes, so they control it through HTTP: see `Store`.
"""

import json
import logging
import os
import re
import sys
import threading
import urllib.request
import uuid
from dataclasses import dataclass

KEY, SECRET = "dummy-key-id", "dummy-secret-for-moto"


@dataclass(frozen=True)
class Store:
    endpoint: str

    def connect(self):
        """Point this process at the server, before it makes a client. Returns s3fs."""
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            del os.environ[name]
        os.environ.update(
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ENDPOINT_URL=self.endpoint,
            AWS_ACCESS_KEY_ID=KEY,
            AWS_SECRET_ACCESS_KEY=SECRET,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            AWS_MAX_ATTEMPTS="1",  # So that shardwise's retries are the ones under test.
            NO_PROXY="127.0.0.1",
            no_proxy="127.0.0.1",
        )
        import fsspec

        from shardwise._files import urls

        urls.PAUSES = (0.01,) * len(urls.PAUSES)
        return fsspec.filesystem("s3")

    def _send(self, method, path, value=None):
        data = None if value is None else json.dumps(value).encode()
        request = urllib.request.Request(f"{self.endpoint}/{path}", data, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.read()

    def new_bucket(self):
        self._send("PUT", name := f"bucket-{uuid.uuid4().hex[:12]}")
        return f"s3://{name}"

    def fail(self, pattern, status=500, times=-1, *, after=False):
        """Fail requests that match `METHOD /path?query`, with `after` once they took effect."""
        self._send("POST", "_faults", [[pattern, status, times, after]])

    def heal(self):
        """Returns how many requests have failed."""
        return json.loads(self._send("POST", "_faults", []))

    def requests(self):
        """The requests since the last call, each with the bytes of its answer."""
        return json.loads(self._send("POST", "_requests", []))


def _with_faults(app):
    faults, seen, failed, lock = [], [], [], threading.Lock()

    def serve(request, respond):
        path = request["PATH_INFO"]
        line = f"{request['REQUEST_METHOD']} {path}?{request['QUERY_STRING']}"
        length = int(request.get("CONTENT_LENGTH") or 0)
        with lock:  # moto's own state is not safe for threads.
            if path in ("/_faults", "/_requests"):
                given = json.loads(request["wsgi.input"].read(length))
                answer = json.dumps(len(failed) if path == "/_faults" else seen).encode()
                if path == "/_faults":
                    faults[:], failed[:] = given, []
                else:
                    seen.clear()
                respond("200 OK", [])
                return [answer]
            fault = next((e for e in faults if e[2] and re.search(e[0], line)), None)
            if fault is None:
                body = b"".join(app(request, respond))
                seen.append((line, len(body)))
                return [body]
            fault[2] -= 1
            failed.append(line)
            if fault[3]:
                list(app(request, lambda *_: None))
            else:
                request["wsgi.input"].read(length)
        code = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}[fault[1]]
        respond(f"{fault[1]} {code}", [("Content-Type", "application/xml")])
        # Some stores do quote the key in an error.
        text = f"<Error><Code>{code}</Code><Message>For {KEY}, {SECRET}</Message></Error>"
        return [text.encode()]

    return serve


def main():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, _with_faults(create_backend_app("s3")), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
