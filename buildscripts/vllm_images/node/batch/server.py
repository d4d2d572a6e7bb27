"""vLLM's own server on a private Unix socket: the one interface that all its releases share."""

import asyncio
import base64
import json
import os
import subprocess
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Protocol
from urllib.parse import urlsplit

from .formats import to_json
from .provenance import read_flags

_ENTRYPOINT = "/opt/vllm-images/bin/entrypoint"
_JSON = "application/json"
_SECONDS_TO_END = 10
_TRIES = 3
_SECONDS_TO_CONNECT = 60
_PAUSES_AFTER = frozenset(2**power for power in range(5, 12))  # requests

Response = tuple[int, dict[str, Any]]


class Server(Protocol):
    def exit_code(self) -> int | None: ...

    async def ask(self, url: str, body: dict[str, Any]) -> Response: ...


class Ended(Exception):
    """The server has ended, or this program was told to."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = 128 - exit_code if exit_code < 0 else exit_code or 1


@asynccontextmanager
async def serve(command: Sequence[str], check: Callable[[], None]) -> AsyncIterator[Server]:
    """The block begins once vLLM is ready. Until then `check` is called, to raise or return."""
    # The entrypoint reads the weights ahead and makes the server safe, as for `serve`.
    launcher = [_ENTRYPOINT] if os.path.exists(_ENTRYPOINT) else []
    # Only this user can reach the socket, so a key would only cost time.
    env = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    with tempfile.TemporaryDirectory(prefix="batch-") as folder:
        bound, socket = os.path.join(folder, "new"), os.path.join(folder, "socket")
        argv = [*launcher, *command, "--uds", bound, "--disable-uvicorn-access-log"]
        process = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL)
        try:
            server = _Vllm(process, socket, read_flags(command).get("--allowed-media-domains"))
            while not await server.is_healthy():
                with suppress(FileNotFoundError):  # a second try at starting needs the name free
                    os.replace(bound, socket)
                check()
                if (code := process.poll()) is not None:
                    raise Ended(code)
                await asyncio.sleep(0.1)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_END)
            process.kill()


class _Vllm:
    def __init__(
        self, process: "subprocess.Popen[bytes]", socket: str, domains: list[str] | None
    ) -> None:
        self._process, self._socket, self._domains = process, socket, domains
        self._queue, self._asked = asyncio.Lock(), 0

    def exit_code(self) -> int | None:
        return self._process.poll()

    async def is_healthy(self) -> bool:
        with suppress(OSError):  # a time-out is one too
            return (await asyncio.wait_for(self._send("GET /health", _JSON, b""), 1))[0] == 200
        return False

    async def ask(self, url: str, body: dict[str, Any]) -> Response:
        if url.startswith("/v1/audio/"):
            try:
                kind, content = _form(body, await _read_sound(body["file_url"], self._domains))
            except Exception as error:  # whatever the fetch raises is this request's fault
                return 400, _error(f"file_url cannot be read: {error}", 400)
        else:
            kind, content = _JSON, to_json(body).encode()
            # `vllm run-batch` takes any path in front of these.
            url = next((end for end in ("/score", "/rerank") if url.endswith(end)), url)
        await self._wait_for_turn()
        began, failures = time.monotonic(), 0
        while True:
            try:
                return _read_response(*await self._send(f"POST {url}", kind, content))
            except OSError as error:
                # A socket whose queue is full fails at once, which says nothing of the request.
                failures += time.monotonic() > began + _SECONDS_TO_CONNECT
                if failures == _TRIES:
                    return 503, _error(f"vLLM did not respond: {error}", 503)
                await asyncio.sleep(0.2)

    async def _wait_for_turn(self) -> None:
        """Let the first requests in by growing groups, each once the server has caught up.

        It takes all that it has through each step together, so the GPU would idle for seconds.
        """
        async with self._queue:
            if self._asked in _PAUSES_AFTER:
                await self.is_healthy()
            self._asked += 1

    async def _send(self, request: str, kind: str, content: bytes) -> tuple[int, bytes]:
        """In HTTP 1.0 each request has its own connection, which an idle API process accepts."""
        headers = f"Host: localhost\r\nContent-Type: {kind}\r\nContent-Length: {len(content)}"
        reader, writer = await asyncio.open_unix_connection(self._socket)
        with closing(writer):
            writer.write(f"{request} HTTP/1.0\r\n{headers}\r\n\r\n".encode() + content)
            head, found, body = (await reader.read()).partition(b"\r\n\r\n")
        if not found:
            raise ConnectionResetError("the connection was closed")
        return int(head.split(None, 2)[1]), body


def _form(body: dict[str, Any], sound: bytes) -> tuple[str, bytes]:
    """Its content type, and its content."""
    fields = [('name="file"; filename="audio.bin"', sound)]
    for name, value in body.items():
        field = to_json(f"{name}[]" if name == "timestamp_granularities" else name)
        for one in value if isinstance(value, list) else [value]:
            if name != "file_url" and one is not None:
                text = one if isinstance(one, str) else to_json(one)
                fields.append((f"name={field}", text.encode()))
    boundary = uuid.uuid4().hex
    parts = (
        f"--{boundary}\r\nContent-Disposition: form-data; {named}\r\n\r\n".encode() + content
        for named, content in fields
    )
    return f"multipart/form-data; boundary={boundary}", b"\r\n".join(
        [*parts, f"--{boundary}--\r\n".encode()]
    )


async def _read_sound(url: str, domains: list[str] | None) -> bytes:
    """The server takes sound only as an upload."""
    if url.startswith("data:"):
        return base64.b64decode(url.partition(";base64,")[2], validate=True)
    # vLLM's own fetcher, which has the image's rules on the addresses that a request may name.
    from vllm.connections import global_http_connection

    if domains and ("\\" in url or urlsplit(url).hostname not in domains):
        raise ValueError("its host is not among --allowed-media-domains")
    return bytes(await global_http_connection.async_get_bytes(url))


def _read_response(status: int, content: bytes) -> Response:
    try:
        response = dict(json.loads(content))
    except (ValueError, TypeError):
        status = 500 if status == 200 else status
        return status, _error(content[:500].decode(errors="replace"), status)
    # For a kind of request that the model does not take, vLLM 0.10 says 200, and later ones 501.
    if status == 501 or (status == 200 and response.get("error")):
        return 400, response
    return status, response


def _error(message: str, status: int) -> dict[str, Any]:
    return {"error": {"message": message, "code": status}}
