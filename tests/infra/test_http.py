import gzip
import itertools
import socket
import subprocess
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from lensq.infra.http import ForbiddenError, Outbound, OutboundError, TooLargeError
from tests.support.http_mock import MockServer, Reply, redirect

PUBLIC = "93.184.216.34"  # only ever dialled on the stub below
OK = b"HTTP/1.1 200 OK\r\n"
PRIVATE = ["127.0.0.1", "10.0.0.1", "172.16.0.1", "192.168.0.1", "169.254.0.1", "100.64.0.1"]
PRIVATE += ["0.0.0.0", "224.0.0.1", "::ffff:10.0.0.1"]
PRIVATE_V6 = ["::1", "fd00::1", "fe80::1", "fec0::1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00::"]


class Network:
    """Stands in for DNS and for dialling, so that even a broken guard reaches only our mocks."""

    def __init__(self, monkeypatch):
        self.names, self.wires, self.asked, self.dialled = {}, {}, [], []
        self._getaddrinfo, self._connect = socket.getaddrinfo, socket.socket.connect
        monkeypatch.setattr(socket, "getaddrinfo", self.resolve)
        monkeypatch.setattr(socket.socket, "connect", lambda sock, to: self.dial(sock, to))

    def resolve(self, host, port, family=0, type=0, proto=0, flags=0):
        hosts = [host]
        if host in self.names and not flags & socket.AI_NUMERICHOST:
            self.asked.append(host)
            hosts = self.names[host]()
        numeric = (family, type, proto, socket.AI_NUMERICHOST)
        return [found for x in hosts for found in self._getaddrinfo(x, port, *numeric)]

    def dial(self, sock, address):
        self.dialled.append(address[:2])
        if address not in self.wires:
            raise ConnectionRefusedError(111, "Connection refused")
        self._connect(sock, self.wires[address])

    def wire(self, address):
        self.wires[address] = address


@pytest.fixture(autouse=True)
def network(monkeypatch):
    return Network(monkeypatch)


@pytest.fixture
def server(network):
    with MockServer({"/a": Reply(body=b"picture")}) as server:
        network.wire(server.server_address)
        yield server


@pytest.fixture
def other(network):
    with MockServer({"/a": Reply(body=b"other")}) as server:
        network.wire(server.server_address)
        yield server


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock"
    command += " -addext subjectAltName=DNS:images.test -keyout - -out -"
    path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    return path


@pytest.fixture
def public(network, certificate, monkeypatch):
    """A TLS server that seems to be https://images.test, at a public address."""
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with MockServer({"/a": Reply(body=b"picture")}, certificate) as server:
        network.names["images.test"] = lambda: [PUBLIC]
        network.wires[PUBLIC, 443] = server.server_address
        yield server


def get(server, path, most=100, seconds=20):
    return Outbound([server.host]).get(server.url + path, most, seconds)


def fetch(url, seconds=20):
    return Outbound([]).get(url, 100, seconds)


def trickle(start):
    yield start
    while True:
        time.sleep(0.02)
        yield b"0"


def test_a_public_host_is_reached_at_the_address_that_was_checked(network, public):
    network.names["images.test"] = iter([[PUBLIC], ["127.0.0.1"]]).__next__
    assert fetch("HTTPS://Images.test/a?name=é b#part") == b"picture"
    assert network.dialled == [(PUBLIC, 443)]
    [seen] = public.received
    assert seen.path == "/a?name=%C3%A9%20b"
    assert seen.headers["Host"] == "images.test"


def test_addresses_that_are_private_unusable_or_down_are_passed_over(network, public, monkeypatch):
    monkeypatch.setattr("urllib3.util.connection.HAS_IPV6", False)
    network.names["images.test"] = lambda: ["10.0.0.1", "2606:2800::1", "93.184.216.35", PUBLIC]
    assert fetch("https://images.test/a") == b"picture"
    assert network.dialled == [("93.184.216.35", 443), (PUBLIC, 443)]


def test_a_certificate_must_name_the_host_and_have_a_known_signer(network, public, monkeypatch):
    network.names["else.test"] = lambda: [PUBLIC]
    with pytest.raises(OutboundError, match=r"certificate.*mismatch"):
        fetch("https://else.test/a")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    with pytest.raises(OutboundError, match=r"certificate.*signed") as caught:
        fetch("https://images.test/a")
    assert not caught.value.passing
    assert not public.received


@pytest.mark.parametrize("address", PRIVATE + PRIVATE_V6)
def test_a_private_address_is_never_dialled(network, address):
    network.names["inside.test"] = lambda: [address]
    with pytest.raises(ForbiddenError, match="LENSQ_TRUSTED_HOSTS"):
        fetch("https://inside.test/a")
    with pytest.raises(ForbiddenError):
        Outbound([]).post("https://inside.test/a", b"", {}, 20)
    with pytest.raises(ForbiddenError):
        Outbound([]).check(f"https://[{address}]/" if ":" in address else f"https://{address}/")
    assert not network.dialled


@pytest.mark.parametrize(
    "url",
    [
        *(f"https://{x}/" for x in ["LocalHost", "a.localhost.", "0x7f.1", "2130706433"]),
        "https://images.test@127.0.0.1:81/",
        "http://127.0.0.1:81/",
        "http://images.test/",
        "ftp://127.0.0.1:80/",
        "file:///a.png",
        "images.test/a.png",
    ],
)
def test_a_url_that_is_plainly_out_of_reach_is_refused_at_once(url):
    with pytest.raises(ForbiddenError):
        Outbound(["127.0.0.1:80"]).check(url)


@pytest.mark.parametrize("rest", ["", "[::1", "a:b", "a:0", "a:99999", "a..b", "a b", "a" * 64])
def test_a_malformed_url_is_refused_without_being_quoted(rest):
    with pytest.raises(OutboundError, match=r"^the URL is malformed$"):
        Outbound([]).check(f"https://{rest}/?key=secret")


def test_a_check_looks_nothing_up(network, public):
    for url in ["https://images.test/a", "http://INSIDE/a", "http://[::1]:81", f"https://{PUBLIC}"]:
        Outbound(["Inside:80", "[::1]:81"]).check(url)
    assert network.asked == network.dialled == []


def test_each_redirect_is_checked(network, server, other, public):
    network.names["inside.test"] = lambda: ["127.0.0.1"]
    for url in [other.url, f"https://{other.host}", f"https://inside.test:{other.server_port}"]:
        server.routes["/go"] = redirect("https://images.test/on")
        public.routes["/on"] = redirect(f"{url}/a")
        with pytest.raises(ForbiddenError):
            get(server, "/go")
    assert len(public.received) == 3
    assert other.server_address not in network.dialled


def test_redirects_are_followed_but_not_for_ever(server):
    server.routes |= {"/go": redirect("a?é"), "/loop": redirect("/loop")}
    assert get(server, "/go") == b"picture"
    assert server.received[-1].path == "/a?%C3%A9"
    with pytest.raises(OutboundError, match="more than 5"):
        get(server, "/loop")


def test_credentials_and_cookies_reach_no_other_host(server, other):
    server.routes["/go"] = redirect("/on")
    server.routes["/on"] = Reply(302, headers={"Location": f"{other.url}/a", "Set-Cookie": "a=b"})
    outbound = Outbound([server.host, other.host])
    assert outbound.get(f"http://me:p%40ss@{server.host}/go", 100, 20) == b"other"
    outbound.get(f"{server.url}/a", 100, 20)
    seen = [x.headers for x in server.received + other.received]
    assert [x["Authorization"] for x in seen] == ["Basic bWU6cEBzcw=="] * 2 + [None] * 2
    assert not any(x["Cookie"] for x in seen)


def test_proxies_and_netrc_are_not_taken_from_the_environment(server, other, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret")
    for name, value in {
        "NETRC": tmp_path / "netrc",
        "http_proxy": other.url,
        "no_proxy": "",
    }.items():
        monkeypatch.setenv(name, str(value))
    assert get(server, "/a") == b"picture"
    assert "Authorization" not in server.received[0].headers


@pytest.mark.parametrize(
    ("reply", "cause", "passing"),
    [
        (Reply(404), "status 404", False),
        (Reply(302), "status 302", False),
        (Reply(429), "status 429", True),
        (Reply(503), "status 503", True),
        (Reply(200, b"half", {"Content-Length": 8}), "broke off", True),
        (Reply(200, b"plain", {"Content-Encoding": "gzip"}), "cannot be decoded", False),
        (redirect("https://[oops/?secret"), "cannot be decoded", False),
        (lambda _: [b"secret\r\n"], "not HTTP", True),
        (redirect("https://unknown.test/?secret"), "not found in DNS", False),
        (redirect(f"https://{PUBLIC}/?secret"), "Connection refused", True),
    ],
)
def test_a_failure_names_its_cause_and_no_secret(server, reply, cause, passing):
    server.routes["/a"] = reply
    with pytest.raises(OutboundError, match=cause) as caught:
        Outbound([server.host]).get(f"http://me:secret@{server.host}/a?secret", 100, 20)
    assert caught.value.passing == passing
    assert "secret" not in str(caught.value)


def test_a_body_is_capped_while_it_is_read_and_after_it_is_decoded(server):
    zipped = {"Content-Encoding": "gzip"}
    server.routes |= {
        "/fits": Reply(200, gzip.compress(b"a" * 100), zipped),
        "/says": Reply(headers={"Content-Length": 10**12}),
        "/endless": lambda _: itertools.chain([OK + b"\r\n"], itertools.repeat(b"a" * 4096)),
        "/bomb": Reply(200, gzip.compress(bytes(2**25)), zipped),
    }
    assert get(server, "/fits", 100) == b"a" * 100
    tracemalloc.start()
    try:
        for path, most in [("/fits", 99), ("/says", 10**5), ("/endless", 10**5), ("/bomb", 10**5)]:
            with pytest.raises(TooLargeError):
                get(server, path, most)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.timeout(20)
@pytest.mark.parametrize("start", [b"X: ", b"\r\n", b"Transfer-Encoding: chunked\r\n\r\n"])
def test_the_deadline_holds_against_trickled_headers_and_bodies(public, start):
    public.routes["/a"] = lambda _: trickle(OK + start)
    with pytest.raises(OutboundError, match="in time") as caught:
        Outbound([]).get("https://images.test/a", 10**6, 0.2)
    assert caught.value.passing


@pytest.mark.timeout(20)
def test_the_deadline_holds_against_a_trickled_handshake_and_a_silent_resolver(network):
    def shake():
        with suppress(OSError), listener.accept()[0] as peer:
            for piece in trickle(b"\x16\x03\x03\x3f\xff"):
                peer.sendall(piece)

    over = threading.Event()
    network.names["silent.test"] = lambda: over.wait() and [PUBLIC]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        network.wires[PUBLIC, 443] = listener.getsockname()
        threading.Thread(target=shake, daemon=True).start()
        for host in [PUBLIC, "silent.test"]:
            with pytest.raises(OutboundError, match="in time"):
                Outbound([]).post(f"https://{host}/a", b"", {}, 0.2)
    over.set()


def test_redirects_share_one_deadline(server):
    server.routes["/slow"] = lambda _: time.sleep(0.1) or redirect("/slow")
    with pytest.raises(OutboundError, match="in time"):
        get(server, "/slow", seconds=0.25)


def test_a_post_gives_the_status_and_neither_follows_nor_reads_the_answer(server):
    server.routes |= {"/go": redirect("/a"), "/endless": lambda _: trickle(OK + b"\r\n")}
    post = Outbound([server.host]).post
    assert post(f"{server.url}/go", b"{}", {"webhook-id": "1"}, 20) == 302
    [seen] = server.received
    assert seen.method == "POST"
    assert seen.body == b"{}"
    assert seen.headers["webhook-id"] == "1"
    assert post(f"{server.url}/endless", b"", {}, 20) == 200


def test_many_threads_each_get_their_own_answer(server):
    together, outbound = threading.Barrier(128), Outbound([server.host])
    server.routes["/a"] = lambda seen: (together.wait(20), Reply(body=seen.path.encode()))[1]
    paths = [f"/a?{n}" for n in range(128)]
    with ThreadPoolExecutor(128) as pool:
        bodies = pool.map(lambda path: outbound.get(server.url + path, 100, 20).decode(), paths)
        assert list(bodies) == paths
