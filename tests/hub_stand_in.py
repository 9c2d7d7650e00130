"""A hub on loopback that serves one folder as any model, and counts what it sends."""

import contextlib
import hashlib
import http.server
import re
import threading

GATE = "Access to this model is restricted. You must have access to it and be authenticated."


@contextlib.contextmanager
def serving(folder, token=None, ranges=True, revision="main"):
    """With a `token`, the model is gated. No other revision has any file."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            file = folder / self.path.partition(f"/resolve/{revision}/")[2]
            if token and self.headers.get("Authorization") != f"Bearer {token}":
                return self.answer(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": GATE})
            if not file.is_file():
                return self.answer(404, {"X-Error-Code": "EntryNotFound"})
            content = file.read_bytes()
            headers = {"ETag": hashlib.sha256(content).hexdigest()}
            if ranges and (span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                return self.answer(206, headers, content[int(span[1]) : int(span[2]) + 1])
            return self.answer(200, headers, content)

        do_HEAD = do_GET

        def answer(self, status, headers, content=b""):
            self.send_response(status)
            headers |= {"X-Repo-Commit": "0" * 40, "Content-Length": str(len(content))}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                server.sent += len(content)
                with contextlib.suppress(ConnectionError):  # The client has read enough.
                    self.wfile.write(content)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sent, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
