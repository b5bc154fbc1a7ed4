import time
from contextlib import closing

import pytest

from joulebook.core.errors import SettingsError
from joulebook.io.http import CertificateError, HttpClient, HttpError
from tests.support.redfish import self_signed, serving


def client_of(server, **options):
    return closing(HttpClient(server.url, **options))


def raw(data):
    def page(request):
        request.wfile.write(data)
        request.close_connection = True

    return page


def test_requests_share_one_connection():
    pages = {"/a%20b?c=1": b"one", "/echo": lambda request: request.reply(201, request.body, ETag="x")}
    with serving(pages) as server, client_of(server) as client:
        assert client.get("/a b?c=1").body == b"one"
        assert client.get("/missing").status == 404
        reply = client.request("POST", "/echo", b"two")
    assert (reply.status, reply.body, reply.headers["etag"]) == (201, b"two", "x")
    assert len({port for _, port, _ in server.requests}) == 1


def test_a_connection_that_the_server_closed_is_opened_again():
    with serving({"/": raw(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")}) as server, client_of(server) as client:
        assert [client.get().body for _ in range(5)] == [b"ok"] * 5


def test_a_post_is_never_sent_twice():
    with serving({"/": b"", "/drop": raw(b"")}) as server, client_of(server) as client:
        client.get()
        with pytest.raises(HttpError):
            client.request("POST", "/drop", b"x")
    assert [path for path, _, _ in server.requests] == ["/", "/drop"]


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"], ids=["headers", "body"])
@pytest.mark.parametrize("tls", [False, True])
def test_a_trickling_reply_meets_the_deadline(start, tls, tmp_path):
    def trickle(request):
        request.wfile.write(start)
        while True:
            request.wfile.write(b"x")
            time.sleep(0.02)  # Each byte comes in time, and the whole never does.

    with (
        serving({"/": trickle}, certificate=self_signed(tmp_path) if tls else None) as server,
        client_of(server, timeout_s=0.3, verify_tls=False) as client,
        pytest.raises(HttpError, match=r"within 0\.3 s"),
    ):
        client.get()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n", "limit of 100 bytes"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 101, "limit of 100 bytes"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + b"1\r\nx\r\n" * 200, "limit of 100 bytes"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nabc", "cut short"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nab", "no whole HTTP reply"),
        (b"SSH-2.0\r\n", "no whole HTTP reply"),
    ],
    ids=range(6),
)
def test_a_wrong_reply_is_refused_and_the_next_is_read(reply, message):
    with serving({"/": raw(reply), "/good": b"x" * 100}) as server, client_of(server, max_reply_bytes=100) as client:
        with pytest.raises(HttpError, match=message):
            client.get()
        assert client.get("/good").body == b"x" * 100


def test_redirects_and_links_stay_on_the_server():
    def to(location):
        return lambda request: request.reply(302, Location=location)

    with (
        serving({"/": b"elsewhere"}) as other,
        serving({"/old": to("new"), "/new": b"here", "/away": to(other.url), "/loop": to("/loop")}) as server,
        client_of(server, headers={"Authorization": "Bearer hush"}) as client,
    ):
        assert client.get("/old").body == b"here"
        for target in ("/away", other.url, other.url.removeprefix("http:")):
            with pytest.raises(HttpError, match="not followed"):
                client.get(target)
        with pytest.raises(HttpError, match="redirects more than"):
            client.get("/loop")
    assert other.requests == []


def test_tls_trusts_the_named_authority_only(tmp_path):
    certificate = self_signed(tmp_path)
    with serving({"/": b"ok"}, certificate=certificate) as server:
        with client_of(server, ca_file=str(certificate)) as client:
            assert client.get().body == client.get().body == b"ok"
        for wrong in (self_signed(tmp_path, "other"), tmp_path / "gone", certificate.with_suffix(".key")):
            with client_of(server, ca_file=str(wrong)) as client, pytest.raises(CertificateError):
                client.get()
    assert len({port for _, port, _ in server.requests}) == 1


@pytest.mark.parametrize("url", ["bmc.invalid", "file:///hush", "http://", "http://a:hush", "https://a:hush@b.invalid"])
def test_a_wrong_url_is_refused_and_not_quoted(url):
    with pytest.raises(SettingsError) as caught:
        HttpClient(url)
    assert "hush" not in str(caught.value)


def test_a_header_that_cannot_be_sent_is_not_quoted():
    with serving({}) as server, client_of(server, headers={"X": "hush\r\nY: 1"}) as client:
        with pytest.raises(HttpError) as caught:
            client.get()
        assert "hush" not in str(caught.value)
