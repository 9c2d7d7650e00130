"""A stand-in for the Hugging Face hub on loopback, which serves one folder as a data set."""

import contextlib
import http.server
import json
import re
import threading
import urllib.parse

from huggingface_hub import HfFileSystem

REPOSITORY = "me/reviews"

_ROUTE = re.compile(rf"(?:/api)?/datasets/{REPOSITORY}(?:/([a-z-]+)/[^/]+/?(.*))?")


class Hub(http.server.ThreadingHTTPServer):
    #: If set, the answer to every download.
    status = None

    def client(self):
        endpoint = f"http://127.0.0.1:{self.server_port}"
        return HfFileSystem(endpoint=endpoint, token=False, skip_instance_cache=True)


@contextlib.contextmanager
def serving(folder):
    with Hub(("127.0.0.1", 0), _Handler) as hub:
        hub.folder = folder
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        status, content, code = self.route()
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass

    def route(self):
        url = urllib.parse.urlsplit(self.path)
        if not (match := _ROUTE.fullmatch(urllib.parse.unquote(url.path))):
            return 404, b"", "RepoNotFound"
        verb, path = match[1], self.server.folder / (match[2] or "")
        if not path.exists():
            return 404, b"", "EntryNotFound"
        if verb == "tree":
            entries = path.rglob("*") if "recursive=true" in url.query.lower() else path.iterdir()
            return 200, list(map(self.facts, entries)), ""
        if verb == "paths-info":
            form = urllib.parse.parse_qs(
                self.rfile.read(int(self.headers["Content-Length"])).decode()
            )
            paths = (path / name for name in form["paths"])
            return 200, [self.facts(entry) for entry in paths if entry.exists()], ""
        if verb == "resolve" and self.server.status:
            return self.server.status, b"", ""
        if verb == "resolve":
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            return 206, path.read_bytes()[first : last + 1], ""
        return 200, {"id": REPOSITORY}, ""

    def facts(self, path):
        kind, name = "file" if path.is_file() else "directory", path.relative_to(self.server.folder)
        return {"type": kind, "path": str(name), "size": path.stat().st_size, "oid": "0"}
