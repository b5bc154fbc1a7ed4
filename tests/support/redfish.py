"""A web server on loopback that serves a table of pages, as a BMC or an exporter does."""

import json
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.needs import program


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append((self.path, self.client_address[1], self.headers.get("Authorization")))
        page = server.pages.get(self.path)
        with suppress(OSError):
            if server.authorization not in (None, self.headers.get("Authorization")):
                self.reply(401)
            elif page is None:
                self.reply(404)
            elif callable(page):
                page(self)
            else:
                self.reply(200, page if isinstance(page, bytes) else json.dumps(page).encode())

    def do_POST(self):
        self.do_GET()

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(pages, authorization=None, certificate=None):
    """A page is bytes, something to send as JSON, or a function that answers the request itself."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.pages, server.authorization, server.requests = pages, authorization, []
    server.handle_error = lambda *_: None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


def self_signed(folder, name="bmc"):
    path = folder / f"{name}.pem"
    words = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name}".split()
    words += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([program("openssl"), *words], check=True, capture_output=True)
    return path


def redfish_pages(chassis):
    """From {chassis id: {resource below it: reply}}, where the resource "" is the chassis itself."""
    root = "/redfish/v1/Chassis"
    pages = {root: {"Members": [{"@odata.id": f"{root}/{name}"} for name in chassis]}}
    for name, resources in chassis.items():
        for resource, reply in {"": {"Id": name}, **resources}.items():
            path = f"{root}/{name}/{resource}".rstrip("/")
            pages[path] = reply
            if resource.startswith("Sensors/"):
                pages.setdefault(f"{root}/{name}/Sensors", {"Members": []})["Members"].append({"@odata.id": path})
    return pages


def never_answering(request):
    """A page that waits until the client hangs up."""
    request.rfile.read(1)
    request.close_connection = True
