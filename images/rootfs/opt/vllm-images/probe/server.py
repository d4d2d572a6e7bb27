"""vLLM's OpenAI server on loopback, asked with and without streaming."""

from __future__ import annotations

import contextlib
import json
import math
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from . import answers, settings
from .step import Context

_HOST = "127.0.0.1"
_MODEL_NAME = "smoke"


class Server:
    """`vllm serve`, whose output goes to the step's log and to `lines`."""

    def __init__(
        self, context: Context, model: str, chosen: dict[str, Any], env: Mapping[str, str]
    ) -> None:
        self._reservation = reserve_port()
        self._port = int(self._reservation.getsockname()[1])
        # The key replaces any that the user has set, and keeps a shared node's other users out.
        self._key = secrets.token_hex()
        self.lines: list[str] = []
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
        self._process = subprocess.Popen(
            [*command, *arguments(model, chosen, self._port)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env={**env, "VLLM_API_KEY": self._key},
            cwd=context.scratch,  # `-m` imports from the working folder, which `vllm` does not
        )
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()

    def wait_until_healthy(self) -> None:
        while not _healthy(self._port):
            if (code := self._process.poll()) is not None:
                raise RuntimeError(f"The server exited with code {code} at start.")
            time.sleep(0.25)

    def ask(self, messages: answers.Conversation, stream: bool, **more: Any) -> answers.Reply:
        return ask(self._port, self._key, messages, stream, **more)

    def require_known(self, name: str, **more: Any) -> None:
        self.wait_until_healthy()
        for stream, who in ((False, name), (True, f"{name}, streaming,")):
            replies = [self.ask(question, stream, **more) for question in answers.questions()]
            answers.require_known(replies, who)

    def close(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(15)
        self._copier.join(1)  # a process that it left behind may keep the pipe open
        self._reservation.close()

    def _copy_output(self) -> None:
        for line in self._process.stdout or ():
            self.lines.append(line)
            sys.stdout.buffer.write(line.encode())


def arguments(model: str, chosen: dict[str, Any], port: int) -> list[str]:
    address = {"host": _HOST, "port": port, "served_model_name": _MODEL_NAME}
    return ["serve", model, *settings.as_flags({**address, **chosen})]


def chat(context: Context) -> str:
    chosen = settings.for_tiny_model(context)
    server = Server(context, answers.TINY_MODELS["dense"], chosen, os.environ)
    with contextlib.closing(server):
        server.require_known("The server")
    return "The OpenAI server gave all known answers, streamed and not."


def ask(
    port: int, key: str, messages: answers.Conversation, stream: bool, **more: Any
) -> answers.Reply:
    """`more` is added to the request's body."""
    body = {
        "model": _MODEL_NAME,
        "messages": messages,
        "temperature": 0,
        "max_tokens": answers.TINY_REPLY_TOKENS,
        "stream": stream,
        **more,
    }
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    # Unlike urllib, http.client ignores a site's proxy settings.
    with contextlib.closing(HTTPConnection(_HOST, port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"The server answered {response.status}: {response.read(500)!r}")
        if stream:
            return _read_stream(response)
        choice = json.load(response)["choices"][0]
    tokens = (choice.get("logprobs") or {}).get("content")
    probability = math.exp(sum(token["logprob"] for token in tokens)) if tokens else None
    text = choice["message"]["content"] or ""
    return answers.Reply(text, choice["finish_reason"] == "stop", probability)


def _read_stream(response: HTTPResponse) -> answers.Reply:
    events = [line[5:].strip() for line in response if line.startswith(b"data:")]
    if events[-1:] != [b"[DONE]"]:
        raise RuntimeError(f"The stream broke off after {events[-1:]}.")
    choices = []
    for chunk in map(json.loads, events[:-1]):
        if "choices" not in chunk:
            raise RuntimeError(f"The server streamed {chunk}.")
        choices += chunk["choices"]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    return answers.Reply(text, any(choice.get("finish_reason") == "stop" for choice in choices))


def reserve_port() -> socket.socket:
    """While vLLM imports, Linux gives this socket's port to nobody else. vLLM can still bind it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((_HOST, 0))
    return reservation


def _healthy(port: int) -> bool:
    with contextlib.closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
