"""What the image's guards decide. tests/engine/test_guards.py tries them on the real vLLM."""

import asyncio
import importlib
import ipaddress
import socket
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe.server import reserve_port
from support.stand_in import TOP
from vllm_images.serving.engines.ports import free_port

GOOD, OTHER = "https://good.example", "https://other.example"


@pytest.fixture(scope="module")
def guards():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TOP / "site")
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setattr(sys, "meta_path", list(sys.meta_path))  # the hooks add their finder
        for name in ("decoders", "media_hosts", "server", "sockets"):
            importlib.import_module(f"vllm_images_guards.{name}")
        yield sys.modules["vllm_images_guards"]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr("os.environ", env := {})
    return env


def status(guard, keys, path="/metrics", method="GET", **headers):
    sent = []

    async def send(message):
        sent.append(message.get("status") or message.get("code"))

    async def app(scope, receive, send):
        await send({"status": 200})

    options = {
        "AuthenticationMiddleware": {"tokens": keys},
        "CORSMiddleware": {"allow_origins": [GOOD]},
    }
    app.user_middleware = [
        SimpleNamespace(cls=type(n, (), {}), kwargs=o) for n, o in options.items()
    ]
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    kind = {"type": "http", "method": method} if method else {"type": "websocket"}
    asyncio.run(guard(app)({**kind, "path": path, "headers": pairs}, None, send))
    return sent[0]


PREFLIGHT = {"method": "OPTIONS", "access_control_request_method": "POST"}


@pytest.mark.parametrize(
    ("keys", "request_", "expected"),
    [
        (["a", "b"], {"authorization": "Bearer b"}, 200),
        (["a", "b"], {"authorization": "bearer a", "origin": "app://desktop"}, 200),
        (["a"], {"authorization": "Bearer "}, 401),
        (["a"], {"authorization": "Basic a"}, 401),
        (["a"], {"path": "/health"}, 200),
        (["a"], {"path": "/health/../metrics"}, 401),
        (["a"], {"host": "x/health?"}, 401),
        (["a"], {"method": "OPTIONS"}, 401),
        (["a"], {"method": "OPTIONS", "origin": GOOD}, 401),
        (["a"], {**PREFLIGHT, "origin": OTHER}, 401),
        (["a"], {**PREFLIGHT, "origin": GOOD}, 200),
        (["a"], {"method": None, "path": "/health"}, 1008),
        (["a"], {"method": None, "authorization": "Bearer a"}, 200),
        ([], {}, 200),
        ([], {"origin": GOOD}, 200),
        ([], {"origin": "http://localhost:8000", "host": "localhost:8000"}, 200),
        ([], {"origin": "http://localhost:3000", "host": "localhost:8000"}, 403),
        ([], {"origin": "http://other.example:8000", "host": "other.example:8000"}, 403),
        ([], {"origin": "null"}, 403),
        ([], {"origin": OTHER, "method": None}, 1008),
    ],
)
def test_who_is_let_in(guards, keys, request_, expected):
    assert status(guards.server.Guard, keys, **request_) == expected


def test_the_documented_middleware_refuses_everybody_if_no_key_is_set(guards, environment):
    environment["VLLM_API_KEY"] = ""
    assert status(sys.modules["vllm_images_auth"].RequireKey, [], authorization="Bearer ") == 401


def test_the_port_that_the_smoke_test_reserves_is_left_for_its_server(guards):
    with reserve_port() as reservation, socket.socket() as other:
        address = reservation.getsockname()
        with pytest.raises(OSError, match="in use"):
            other.bind(address)
        with guards.server.exclusive_socket(address) as bound:
            guards.server.start_listening(bound)
            socket.create_connection(address).close()


def test_a_port_is_kept_while_loading_and_is_free_at_once_after_the_end(guards):
    address = ("127.0.0.1", free_port())
    for _ in range(2):  # the second time, a connection of the first is in TIME_WAIT
        with guards.server.exclusive_socket(address) as first, socket.socket() as second:
            second.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as vLLM would
            second.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            with pytest.raises(OSError, match="in use"):
                second.bind(address)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address)
            guards.server.start_listening(first)
            with pytest.raises(OSError, match="in use"):
                second.bind(address)
            with socket.create_connection(address):
                first.accept()[0].close()


NOT_PUBLIC = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
    *(
        "172.16.0.0/12",
        "192.168.0.0/16",
        "224.0.0.0/3",
        "::/96",
        "fc00::/7",
        "fe80::/9",
        "ff00::/8",
    ),
)


@given(st.one_of(st.ip_addresses(network=network) for network in NOT_PUBLIC))
def test_no_spelling_of_an_internal_address_is_public(guards, address):
    spellings = [address]
    if address.version == 4:
        six_to_four = ipaddress.IPv6Address(0x2002 << 112 | int(address) << 80)
        spellings += [f"::ffff:{address}", f"64:ff9b::{address}", six_to_four]
    assert not any(guards.media_hosts.is_public(str(one)) for one in spellings)


def test_public_and_named_hosts_are_fetched_from(guards, environment):
    check = guards.media_hosts.check
    check("cdn.example", ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::93.184.216.34"])
    environment["VLLM_IMAGES_MEDIA_HOSTS"] = "Files.Lab, 10.1.0.0/16"
    check("files.lab.", ["192.168.0.1"])
    check("store", ["10.1.2.3"])
    with pytest.raises(ValueError, match="VLLM_IMAGES_MEDIA_HOSTS"):
        check("store", ["93.184.216.34", "10.2.0.1"])


@pytest.mark.parametrize(
    ("opencv", "allowed", "decoded"),
    [("4.12.0", "", False), ("4.12.0", "1", True), ("4.13.0", "", True)],
)
def test_video_needs_a_fixed_opencv_or_the_users_consent(
    guards, monkeypatch, environment, opencv, allowed, decoded
):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version_tuple__=(0, 14, 0)))
    monkeypatch.setitem(sys.modules, "cv2", SimpleNamespace(__version__=opencv))
    environment["VLLM_IMAGES_ALLOW_VIDEO"] = allowed
    reader = SimpleNamespace(load_bytes=len)
    guards.decoders.guard_video(SimpleNamespace(VideoMediaIO=reader))
    if decoded:
        assert reader.load_bytes(b"film") == 4
    else:
        with pytest.raises(ValueError, match="VLLM_IMAGES_ALLOW_VIDEO=1"):
            reader.load_bytes(b"film")


@pytest.mark.parametrize(
    ("parallel", "env", "expected"),
    [
        (
            {"distributed_executor_backend": "mp"},
            {"LOCAL_WORLD_SIZE": "2"},
            ("127.0.0.1", "lo", "=lo"),
        ),
        ({}, {"NCCL_SOCKET_IFNAME": "hsn"}, ("127.0.0.1", "lo", "hsn")),
        ({"distributed_executor_backend": "ray"}, {}, (None, None, None)),
        ({}, {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, (None, None, None)),
        ({"nnodes": 2}, {}, (None, None, None)),
        ({"data_parallel_master_ip": "node1"}, {}, (None, None, None)),
        ({}, {"MASTER_ADDR": "node1"}, (None, None, None)),
        ({"worker_extension_cls": "a.B"}, {"VLLM_HOST_IP": "127.0.0.1"}, ("127.0.0.1", None, None)),
    ],
)
def test_only_an_engine_with_no_peers_elsewhere_is_put_on_loopback(
    guards, environment, parallel, env, expected
):
    environment.update(env)
    config = SimpleNamespace(parallel_config=SimpleNamespace(**parallel))
    vllm = SimpleNamespace(init_distributed_environment=dict)
    vllm.EngineArgs = SimpleNamespace(create_engine_config=lambda: config)
    guards.sockets.default_to_loopback(vllm)
    guards.sockets.confine_groups(vllm)
    vllm.EngineArgs.create_engine_config()
    vllm.init_distributed_environment()
    names = ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    assert tuple(map(environment.get, names)) == expected
