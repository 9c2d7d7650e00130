"""A stand-in for Cloud Storage's JSON API on loopback: as much as gcsfs and TensorStore use."""

import base64
import http.server
import itertools
import json
import random
import re
import threading
import time
import urllib.parse

import google_crc32c

BUCKET = "bucket"

_ROUTE = re.compile(
    r"(/download|/upload)?/storage/v1/b/([^/]+)(/o)?/?([^/]*)"
    r"(?:/(moveTo|rewriteTo)(?:/b/[^/]+)?/o/(.+))?"
)


class Emulator(http.server.ThreadingHTTPServer):
    """Each answer takes `delay` seconds, and a share `failures` of them is a 429 or a 503.

    Both may change while it runs. `refuses(method, path)` picks requests to answer with 403.
    """

    request_queue_size = 1024

    def __init__(self, delay=0.0, failures=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.delay, self.failures, self.random = delay, failures, random.Random(0)
        self.refuses = lambda method, path: False
        self.requests = self.failed = self.in_flight = self.most_in_flight = 0
        self.objects = {}  # name: (generation, content)
        self.uploads = {}
        self.strays = []  # Requests for anything but storage, such as for credentials.
        self.lock = threading.Lock()
        self.generations = itertools.count(1)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def environment(self):
        """Also poses as the metadata service, so that a look-up would show in `strays`."""
        address = f"127.0.0.1:{self.server_port}"
        metadata = ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP")
        return {"STORAGE_EMULATOR_HOST": f"http://{address}"} | dict.fromkeys(metadata, address)

    def put(self, name, content):
        self.objects[name] = next(self.generations), content

    def read(self, name):
        return self.objects[name][1]

    def names(self, prefix):
        return sorted(n.removeprefix(prefix) for n in list(self.objects) if n.startswith(prefix))

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server = self.server
        with server.lock:
            server.requests += 1
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(server.delay)
        with server.lock:
            server.in_flight -= 1
            if server.random.random() < server.failures:
                server.failed += 1
                status, content, headers = server.random.choice((429, 503)), b"", {}
            elif server.refuses(self.command, urllib.parse.unquote(self.path)):
                status, content, headers = 403, b"", {}
            else:
                status, content, headers = self.route(url.path)
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def log_message(self, *_):
        pass

    def route(self, path):
        if not (match := _ROUTE.fullmatch(path)):
            self.server.strays.append(path)
            return 404, b"", {}
        kind, bucket, has_objects, name, verb, target = map(urllib.parse.unquote, match.groups(""))
        if bucket != BUCKET:
            return 404, b"", {}
        if kind == "/upload":
            return self.upload(path)
        if not name:
            return 200, self.listing() if has_objects else {"name": bucket}, {}
        current = self.server.objects.get(name, (None,))[0]
        if current is None or self.query.get("generation", str(current)) != str(current):
            return 404, b"", {}
        if refusal := self.unmet_condition(name):
            return refusal, b"", {}
        if verb == "moveTo":
            self.server.put(target, self.server.objects.pop(name)[1])
            return 200, self.facts(target), {}
        if verb == "rewriteTo":
            self.server.put(target, self.server.read(name))
            return 200, {"done": True, "resource": self.facts(target)}, {}
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        return (
            self.download(name) if self.query.get("alt") == "media" else (200, self.facts(name), {})
        )

    def unmet_condition(self, name):
        generation = str(self.server.objects.get(name, (0,))[0])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412
        return 304 if self.query.get("ifGenerationNotMatch") == generation else None

    def facts(self, name):
        generation, content = self.server.objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "crc32c": base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode(),
        }

    def listing(self):
        prefix = self.query.get("prefix", "")
        names = self.server.names(prefix)
        nested = {name for name in names if self.query.get("delimiter") and "/" in name}
        return {
            "kind": "storage#objects",
            "items": [self.facts(prefix + name) for name in names if name not in nested],
            "prefixes": sorted({f"{prefix}{name.partition('/')[0]}/" for name in nested}),
        }

    def download(self, name):
        generation, content = self.server.objects[name]
        headers = {"x-goog-generation": generation}
        if "Range" not in self.headers:
            return 200, content, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(content) - int(last), 0)
        part = content[start : int(last) + 1 if first and last else None]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return 206 if part else 416, part, headers

    def upload(self, path):
        name, content = self.query.get("name"), self.body
        if "upload_id" in self.query:
            name, received = self.server.uploads[self.query["upload_id"]]
            received += content
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"}
            content = bytes(received)
        elif self.query["uploadType"] == "resumable":
            key = str(len(self.server.uploads))
            self.server.uploads[key] = name or json.loads(content)["name"], bytearray()
            return 200, b"", {"Location": f"http://{self.headers['Host']}{path}?upload_id={key}"}
        elif self.query["uploadType"] == "multipart":
            boundary = b"--" + self.headers.get_param("boundary").encode()
            parts = [
                re.split(rb"\r?\n\r?\n", p, maxsplit=1)[1] for p in content.split(boundary)[1:3]
            ]
            line_end = b"\r\n" if content.startswith(boundary + b"\r") else b"\n"
            name, content = json.loads(parts[0])["name"], parts[1].removesuffix(line_end)
        if refusal := self.unmet_condition(name):
            return refusal, b"", {}
        self.server.put(name, content)
        return 200, self.facts(name), {}
