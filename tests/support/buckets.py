"""Object stores on loopback: moto's S3, and the four calls of Google's that TensorStore makes."""

import contextlib
import http.server
import itertools
import json
import os
import threading
import urllib.parse
import urllib.request
from unittest import mock


class Gcs(http.server.BaseHTTPRequestHandler):
    def answer(self):
        url = urllib.parse.urlsplit(self.path)
        query, (bucket, _, name) = (
            dict(urllib.parse.parse_qsl(url.query)),
            url.path.partition("/o/"),
        )
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.turn:
            status, body, headers = (404, b"{}", {})
            if self.server.refusal and "process_0" in name:
                status = self.server.refusal
            elif "/b/bucket" in bucket:
                name = urllib.parse.unquote(name) or query.get("name")
                if self.command != "GET" and self.server.loses_answer(name):
                    self.of_object(name, query, data)
                status, body, headers = (
                    self.of_object(name, query, data) if name else self.listing(query)
                )
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_DELETE = answer

    def listing(self, query):
        first, last = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
        names = sorted(name for name in self.server.objects if first <= name < last)
        return 200, json.dumps({"items": list(map(self.about, names))}).encode(), {}

    def about(self, name):
        generation, data = self.server.objects[name]
        return {"name": name, "generation": str(generation), "size": str(len(data))}

    def of_object(self, name, query, data):
        objects = self.server.objects
        generation, held = objects.get(name, (0, b""))
        if not generation and self.command != "POST":
            return 404, b"{}", {}
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, b"{}", {}
        if self.command == "DELETE":
            del objects[name]
            return 204, b"", {}
        if self.command == "POST":
            objects[name] = (next(self.server.generations), data)
        if query.get("alt") != "media":
            return 200, json.dumps(self.about(name)).encode(), {}
        headers = {"x-goog-generation": generation}
        if "Range" not in self.headers:
            return 200, held, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        first, last = int(first), min(int(last or len(held)), len(held) - 1)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(held)}"
        return 206, held[first : last + 1], headers

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    """`gs://bucket` and `s3://bucket`. TensorStore reads these variables once in a process."""
    from moto.server import ThreadedMotoServer

    s3 = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gcs) as gcs:
        gcs.objects, gcs.generations, gcs.turn = {}, itertools.count(1), threading.Lock()
        gcs.refusal = None  # a status for the arrays' files
        gcs.loses_answer = lambda name: False  # if so, a write's retry is answered instead
        threading.Thread(target=gcs.serve_forever, args=(0.01,), daemon=True).start()
        s3.start()
        endpoint = f"http://127.0.0.1:{s3.get_host_and_port()[1]}"
        environment = {
            "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{gcs.server_port}",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_REGION": "us-east-1",
            "no_proxy": "127.0.0.1",
            # With these, neither client asks a cloud's metadata server for credentials.
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCE_METADATA_ROOT": f"127.0.0.1:{gcs.server_port}",
            "AWS_ACCESS_KEY_ID": "none",
            "AWS_SECRET_ACCESS_KEY": "none",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with mock.patch.dict(os.environ, environment):
            urllib.request.urlopen(
                urllib.request.Request(f"{endpoint}/bucket", method="PUT")
            ).close()
            yield gcs
        s3.stop()
        gcs.shutdown()
