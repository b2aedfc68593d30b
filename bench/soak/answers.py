"""Reads the replies of the three generating routes into one form, and compares them."""

import json
from dataclasses import dataclass, field
from typing import Any

from bench.soak.ledger import Kind, Problem

Json = dict[str, Any]

_LOGPROB_TOLERANCE = 1e-3


@dataclass
class Choice:
    text: str = ""
    finish_reason: str | None = None
    logprobs: list[float] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)  # between the two likeliest, where two are listed

    def add_token(self, logprob: float, alternatives: list[float]) -> None:
        self.logprobs.append(logprob)
        if len(alternatives) > 1:
            best, second, *_ = sorted(alternatives, reverse=True)
            self.margins.append(best - second)

    def add_entries(self, entries: list[Json]) -> None:
        for entry in entries:
            self.add_token(entry["logprob"], [other["logprob"] for other in entry["top_logprobs"]])


@dataclass
class Answer:
    choices: dict[int, Choice] = field(default_factory=dict)
    kv_transfer_params: Json = field(default_factory=dict)


def is_busy(status: int, body: bytes) -> bool:
    """Returns whether the reply is the 503 of a full queue or memory budget. Raises for any other 5xx."""
    if status >= 500 and not (
        status == 503 and (b"--max-num-queued-reqs" in body or b"--request-memory-bytes" in body)
    ):
        raise Problem(Kind.SERVER_ERROR, f"{status} {body[:500]!r}")
    return status == 503


def read_answer(body: bytes, is_stream: bool) -> Answer:
    """Parses a reply. A stream may be cut off anywhere."""
    answer = Answer()
    events = [event.rpartition(b"\ndata: ")[2].removeprefix(b"data: ") for event in body.split(b"\n\n")[:-1]]
    for data in events if is_stream else [body]:
        if data == b"[DONE]":
            continue
        content = json.loads(data)
        whole = content.get("response", content)
        if whole.get("error"):
            raise Problem(Kind.SERVER_ERROR, f"in mid-stream, {whole['error']}")
        answer.kv_transfer_params |= whole.get("kv_transfer_params") or {}
        if "choices" in content:
            for part in content["choices"]:
                _add_part(answer.choices.setdefault(part["index"], Choice()), part)
        else:
            _add_response(answer.choices.setdefault(0, Choice()), whole, is_stream)
    return answer


def _add_part(choice: Choice, part: Json) -> None:
    if choice.finish_reason:
        raise Problem(Kind.WRONG_TEXT, f"{part} follows the finish_reason")
    choice.text += part.get("text") or (part.get("delta") or part.get("message") or {}).get("content") or ""
    choice.finish_reason, logprobs = part["finish_reason"], part["logprobs"] or {}
    choice.add_entries(logprobs.get("content", []))
    for logprob, top in zip(logprobs.get("token_logprobs", ()), logprobs.get("top_logprobs", ()), strict=True):
        if logprob is not None:  # an echoed prompt's first token has none, nor any of them after an early abort
            choice.add_token(logprob, list(top.values()))


def _add_response(choice: Choice, content: Json, is_stream: bool) -> None:
    if content.get("type") == "response.output_text.delta":
        choice.text += content["delta"]
        choice.add_entries(content["logprobs"])
    for part in [] if is_stream else [part for item in content["output"] for part in item["content"]]:
        choice.text += part["text"]
        choice.add_entries(part["logprobs"])
    if content.get("status") == "completed":
        choice.finish_reason = "stop"
    elif content.get("status") == "incomplete":
        choice.finish_reason = "length" if content["incomplete_details"]["reason"] else "abort"


def compare(answer: Answer, expected: Answer, stop: str, *, is_whole: bool, may_abort: bool) -> None:
    """Raises unless each choice is the expected one, or a beginning of it that the client or an operator cut off."""
    if answer.choices.keys() - expected.choices.keys():
        raise Problem(Kind.WRONG_TEXT, f"there are the choices {list(answer.choices)}")
    for index, right in expected.choices.items():
        got = answer.choices.get(index, Choice())
        if got.finish_reason == "abort" and may_abort:  # an abort flushes text held back as a possible stop
            is_same = (right.text + stop).startswith(got.text) and len(got.logprobs) <= len(right.logprobs)
        elif got.finish_reason is None and not is_whole:
            is_same = right.text.startswith(got.text) and len(got.logprobs) <= len(right.logprobs)
        else:
            is_same = _outline(got) == _outline(right)
        if not is_same:
            raise Problem(Kind.WRONG_TEXT, f"choice {index} is {_outline(got)!r}, not {_outline(right)!r}")
        for place, (this, that) in enumerate(zip(got.logprobs, right.logprobs, strict=False)):
            if not abs(this - that) <= _LOGPROB_TOLERANCE:
                raise Problem(Kind.WRONG_TEXT, f"logprob {place} of choice {index} is {this}, not {that}")


def _outline(choice: Choice) -> tuple[str | None, int, str]:
    return choice.finish_reason, len(choice.logprobs), choice.text
