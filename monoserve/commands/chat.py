"""`monoserve chat`: a terminal client for a running server."""

import argparse
import json
import os
import re
import signal
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from typing import Any, TextIO

from monoserve.commands.process import exit_now
from monoserve.core.errors import StartupError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LISTING_TIMEOUT_S = 30  # replies have no timeout, because they may wait long in a busy server's queue


class _Failed(Exception):
    """The server refused a request, or did not complete it."""


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("monoserve chat", description="Chat with a running server.")
    parser.add_argument("--url", default="http://localhost:8000/v1", help="the API's base URL (default: %(default)s)")
    parser.add_argument("--model-name", metavar="NAME", help="default: the first that the server lists")
    parser.add_argument("--api-key", metavar="KEY", help="or set VLLM_API_KEY or OPENAI_API_KEY")
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's system message")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="send one message, print the reply and exit")
    flags = parser.parse_args(arguments)
    server = _Server(flags.url, flags.api_key or os.getenv("VLLM_API_KEY") or os.getenv("OPENAI_API_KEY") or "")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        first_model = server.first_model()  # also when a model is named, so that a wrong URL or key shows at once
        chat = _Chat(server, flags.model_name or first_model, flags.system_prompt)
        if flags.quick is None and sys.stdin.isatty():
            _converse(chat)
        elif sum(not chat.say(message) for message in (_piped() if flags.quick is None else [flags.quick])):
            exit_now(1)
    except _Failed as error:
        raise StartupError(_escape_controls(str(error))) from None
    except KeyboardInterrupt:
        exit_now(128 + signal.SIGINT)
    except BrokenPipeError:
        exit_now(128 + signal.SIGPIPE)


def _converse(chat: "_Chat") -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing)

    _note(f"Chatting with {chat.model}. Ctrl-C stops a reply, and Ctrl-D leaves.")
    while True:
        try:
            if (message := input("> ")).strip():
                chat.say(message)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _piped() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
    return (line.rstrip("\r\n") for line in sys.stdin if line.strip())


class _Chat:
    def __init__(self, server: "_Server", model: str, system_prompt: str | None) -> None:
        self.model = model
        self._server = server
        self._history = [{"role": "system", "content": system_prompt}] if system_prompt else []

    def say(self, message: str) -> bool:
        """Sends a message and prints the reply. Returns whether the turn succeeded."""
        asked, answer, finish_reason = [*self._history, {"role": "user", "content": message}], "", None
        try:
            with self._server.reply(self.model, asked) as choices, _Screen() as screen:
                for choice in choices:
                    delta, finish_reason = choice.get("delta") or {}, choice.get("finish_reason")
                    answer += delta.get("content") or ""
                    screen.show(delta.get("reasoning") or delta.get("reasoning_content") or "", sys.stderr)
                    screen.show(delta.get("content") or "", sys.stdout)
        except _Failed as error:
            _note(f"monoserve: {error} (this turn is not kept)")
            return False
        except KeyboardInterrupt:
            if answer:  # keep the partial answer, which the user has read and may refer to
                self._history = [*asked, {"role": "assistant", "content": answer}]
            raise
        self._history = [*asked, {"role": "assistant", "content": answer}]
        if finish_reason == "length":
            _note("monoserve: the reply was cut short by the server's limit on tokens")
        return True


class _Screen:
    """Prints one reply. Reasoning goes to stderr, so that stdout holds only the answer."""

    def __enter__(self) -> "_Screen":
        self._stream: TextIO | None = None
        return self

    def __exit__(self, *_: object) -> None:
        self._end_paragraph()

    def show(self, text: str, stream: TextIO) -> None:
        if not text:
            return
        text = _escape_controls(text)
        if stream is not self._stream:
            self._end_paragraph()
            self._stream = stream
            text = f"[reasoning] {text}" if stream is sys.stderr else text
        is_dim = stream is sys.stderr and stream.isatty() and not os.getenv("NO_COLOR")
        print(f"\x1b[2m{text}\x1b[0m" if is_dim else text, end="", file=stream, flush=True)

    def _end_paragraph(self) -> None:
        if self._stream:
            print(file=self._stream, flush=True)


class _Server:
    def __init__(self, url: str, key: str) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise StartupError(f"--url cannot be {url!r}: it must look like http://localhost:8000/v1")
        if not key.strip().isprintable():  # the library's own refusal would print the key
            raise StartupError("the API key has a line break or another control character in it")
        self._url = url.rstrip("/")
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key.strip()}"

    def first_model(self) -> str:
        with self._explained(), self._open("/models", None, _LISTING_TIMEOUT_S) as response:
            return str(json.load(response)["data"][0]["id"])

    @contextmanager
    def reply(self, model: str, messages: list[dict[str, str]]) -> Iterator[Iterator[dict[str, Any]]]:
        """Yields an iterator over the streamed choice's chunks.

        Leaving the block disconnects, which stops the generation.
        """
        body = json.dumps({"model": model, "messages": messages, "stream": True}).encode()
        with self._explained():
            response = self._open("/chat/completions", body, None)
        with response:
            yield self._choices(response)

    def _choices(self, response: HTTPResponse) -> Iterator[dict[str, Any]]:
        with self._explained():
            for line in response:
                field, _, data = line.partition(b":")
                if field != b"data":
                    continue
                if data.strip() == b"[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise _Failed(event["error"]["message"])
                yield from event["choices"]
        raise _Failed("the server broke off the reply")

    def _open(self, path: str, body: bytes | None, timeout_s: float | None) -> HTTPResponse:
        request = urllib.request.Request(self._url + path, body, self._headers)
        try:
            response: HTTPResponse = urllib.request.urlopen(request, timeout=timeout_s)
        except urllib.error.HTTPError as refusal:
            reason = refusal.reason
            with refusal, suppress(ValueError, LookupError, TypeError):  # a proxy's refusal has another shape
                reason = json.load(refusal)["error"]["message"]
            reason = "give the server's key with --api-key" if refusal.code == 401 else reason
            raise _Failed(f"{request.full_url} answered {refusal.code}: {reason}") from None
        return response

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            reason = " ".join(str(getattr(error, "reason", error)).split())
            raise _Failed(f"no answer from {self._url}: {reason}; start `monoserve serve`, or check --url") from None
        except (ValueError, LookupError, TypeError):
            raise _Failed(f"{self._url} does not answer as an OpenAI API does; check --url") from None


def _note(text: str) -> None:
    print(_escape_controls(text), file=sys.stderr)


def _escape_controls(text: str) -> str:
    """Escapes control characters, which a terminal would obey and a model can be tricked into writing."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))
