"""Images in each API. Every URL here leads to this file's own server on loopback."""

import base64
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from PIL import Image

from monoserve.api import bodies, caller
from monoserve.api.large_json import JsonText
from monoserve.media.reader import ImageReader
from tests.chats import calls, result, says
from tests.images.checkpoints import data_url, picture, user
from tests.images.hosts import file_host
from tests.servers import thread_server, wait_until

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
A, B = picture(10), picture(11, 90, 200)
GREEDY = {"max_tokens": 6, "temperature": 0, "return_token_ids": True}
CALL = calls("{}", ids=["c"])


def file_of(image, kind="png"):
    return base64.b64decode(data_url(image, kind).partition(",")[2])


def at(*urls):
    return [says("user", [{"type": "image_url", "image_url": url} for url in urls])]


def block(image):
    data = data_url(image).partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}


def item(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


@pytest.fixture(scope="module")
def host():
    with file_host({"a": file_of(A), "b": file_of(B), "page": b"<html>"}) as host:
        yield host


@pytest.fixture(scope="module")
def shared(seeing, tmp_path_factory):
    settings = {"limit_mm_per_prompt": {"image": 8}, "max_image_mb": 1, "max_image_pixels": 2**22, "max_model_len": 512}
    settings |= {
        "allowed_media_domains": "127.0.0.1",
        "allowed_local_media_path": str(tmp_path_factory.mktemp("media")),
    }
    with thread_server(seeing("qwen3_vl"), request_memory_bytes=2**26, **settings) as server:
        yield server


@pytest.fixture
def server(shared):
    """Every test must leave no memory claimed."""
    yield shared
    wait_until(lambda: not shared.model.budget.evict() and not shared.model.budget.used)


@pytest.fixture
def admitted(server, monkeypatch):
    """The prompt and the placed images of each request that has been admitted."""
    seen, admit = [], server.model.engine.admission.admit

    def spy(prompts, *others, images, **named):
        seen.append((list(prompts[0]), [(each.image.digest, each.runs) for each in images]))
        return admit(prompts, *others, images=images, **named)

    monkeypatch.setattr(server.model.engine.admission, "admit", spy)
    return seen


def test_a_chat_gives_transformers_tokens_from_any_kind_of_url(server, host, image_reference):
    reference, messages = image_reference("qwen3_vl"), [user(A, B)]
    with open(path := f"{server.model.settings.images.allowed_local_media_path}/b.png", "wb") as file:
        file.write(file_of(B))
    detailed = {"url": f"{host.url}/to/%2Fa", "detail": "low"}
    expected = reference.prompt(messages), reference.greedy(messages, 6)
    for each in (messages, at(f"{host.url}/a", f"{host.url}/b"), at(detailed, f"file://{path}")):
        reply = server.post(CHAT, {"messages": each} | GREEDY)
        assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == expected
    assert server.post("/tokenize", {"messages": messages})["tokens"] == expected[0]
    options = {"size": {"shortest_edge": 32**2, "longest_edge": 6 * 32**2}}
    smaller = {"messages": messages, "mm_processor_kwargs": options}
    assert server.post(CHAT, smaller | GREEDY)["prompt_token_ids"] == reference.prompt(messages, **options)
    assert server.post("/tokenize", smaller)["count"] < len(expected[0])


def test_every_api_makes_the_same_request(server, host, admitted):
    client, text = server.client(), {"type": "text", "text": "Look"}
    chat = [user("Look", A), CALL, result(user("Look", B)["content"]) | {"tool_call_id": "c"}]
    whole = client.chat.completions.create(model="m", messages=chat, max_tokens=6, temperature=0)
    said = {"type": "input_text", "text": "Look"}
    items = [
        says("user", [said, item(data_url(A))]),
        {"type": "function_call", "call_id": "c", "name": "save", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [said, item(f"{host.url}/b")]},
    ]
    with client.responses.stream(model="m", input=items, max_output_tokens=6, temperature=0) as stream:
        assert "".join(it.delta for it in stream if it.type.endswith("text.delta")) == whole.choices[0].message.content
    linked = {"type": "image", "source": {"type": "url", "url": f"{host.url}/b"}}
    turns = [
        says("user", [text, block(A)]),
        says("assistant", [{"type": "tool_use", "id": "c", "name": "save", "input": {}}]),
        says("user", [{"type": "tool_result", "tool_use_id": "c", "content": [text, linked]}]),
    ]
    server.post(MESSAGES, {"messages": turns, "max_tokens": 6})
    assert admitted == [admitted[0]] * 3 and len(admitted[0][1]) == 2
    counts = [(f"{RESPONSES}/input_tokens", {"input": items}), (f"{MESSAGES}/count_tokens", {"messages": turns})]
    assert [server.post(*each)["input_tokens"] for each in counts] == [whole.usage.prompt_tokens] * 2


def test_a_stored_response_keeps_its_files_and_fetches_none_again(server, host, admitted):
    def respond(*input, **fields):
        return server.post(RESPONSES, {"input": input, "max_output_tokens": 2, "temperature": 0} | fields)

    turns = [says("user", [item(f"{host.url}/a")]), says("user", [item(data_url(B))]), says("user", "And?")]
    previous, history, fetches = None, [], len(host.seen)
    for turn in turns:
        previous = respond(turn, previous_response_id=previous and previous["id"])
        history += [turn, *previous["output"]]
    assert len(host.seen) == fetches + 1
    respond(*history[: -len(previous["output"])])
    assert admitted[-1] == admitted[-2] and len(admitted[-1][1]) == 2


def test_the_oldest_images_make_room_when_asked(server, admitted):
    large = [item(data_url(picture(20 + number, 320, 300))) for number in range(6)]
    turns = [each for part in large for each in (says("assistant", "Next?"), says("user", [part]))][1:]
    status, reply = server.call(RESPONSES, {"input": turns})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert "Its images take 540 tokens, and input[0].content[0] takes 90" in reply["error"]["message"]
    server.post(RESPONSES, {"input": turns, "truncation": "auto", "max_output_tokens": 2})
    count = len(admitted[0][1])
    assert 0 < count < 6
    server.post(RESPONSES, {"input": turns[1 - 2 * count :], "max_output_tokens": 2})
    assert admitted[0] == admitted[1]


def test_a_bad_image_is_named_with_the_cause(server, host):
    good, cut = data_url(A), "data:;base64," + base64.b64encode(file_of(picture(12), "jpeg")[:-900]).decode()
    cases = [
        (cut, "is a broken or truncated JPEG file"),
        ("data:image/png;base64,?", "cannot be read: its data is not valid base64"),
        ("data:image/png;base64," + "A" * 2**21, "limit of 1 MiB (--max-image-mb)"),
        (data_url(Image.new("1", (4096, 1025))), "has 4096 x 1025 pixels"),
        (data_url(Image.new("1", (2048, 2048))), "is too large to decode"),
        (f"{host.url}/page", "is an HTML page"),
        (f"{host.url}/gone", "status 404"),
        (f"http://localhost:{host.port}/a", "--allowed-media-domains"),
        (f"file://{__file__}", "--allowed-local-media-path"),
    ]
    for url, cause in cases:
        linked = {"type": "image", "source": {"type": "url", "url": url}}
        for path, field, given, name in [
            (CHAT, "messages", at(good, url), "messages[0].content[1] "),
            (RESPONSES, "input", [says("user", [item(good), item(url)])], "input[0].content[1] "),
            (MESSAGES, "messages", [says("user", [linked])], "messages.0.content.0.image: Could not process image"),
        ]:
            status, reply = server.call(path, {field: given, "stream": True})
            error = reply["error"]
            assert status == 400 and error["message"].startswith(name) and cause in error["message"], error
            assert error.get("param", field) == field


def test_what_cannot_be_honoured_is_refused_by_name(server, host):
    fetches, ask = len(host.seen), {"messages": at(f"{host.url}/a")}
    for path, body, words in [
        (CHAT, {"messages": at(*[f"{host.url}/a"] * 9)}, "content[8] is image 9 of 9, and a prompt may have 8"),
        (CHAT, ask | {"mm_processor_kwargs": {"fps": 2}}, "no option `fps`"),
        (CHAT, ask | {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}, "media_io_kwargs"),
        (CHAT, {"messages": [user(A) | {"role": "system"}]}, "only a user or tool message"),
        (CHAT, {"messages": at(None)}, "needs `image_url`"),
        (CHAT, {"messages": [says("user", [{"type": "video_url"}])]}, "'video_url'"),
        (CHAT, {"messages": [says("user", [*user(A)["content"], {"type": "input_audio"}])]}, "'input_audio'"),
        (f"{CHAT}/render", ask, "token ids alone would lose"),
        ("/v1/completions", {"prompt": "a", "multi_modal_data": {"image": "a"}}, "multi_modal_data"),
        (RESPONSES, {"input": [says("user", [{"type": "input_image", "file_id": "a"}])]}, "file_id"),
        (RESPONSES, {"input": [says("developer", [item(data_url(A))])]}, "from the user or a tool"),
        (MESSAGES, {"messages": [says("user", [{"type": "image", "source": {"type": "file"}}])]}, "needs a `source`"),
    ]:
        status, message = server.refusal(path, body)
        assert status == 400 and words in message, message
    assert len(host.seen) == fetches


def test_language_model_only_says_so(seeing):
    with thread_server(seeing("qwen3_vl"), language_model_only=True) as server:
        status, message = server.refusal(CHAT, {"messages": [user(A)]})
    assert status == 400 and "--language-model-only" in message


def test_only_new_pictures_are_decoded_and_text_does_not_wait_for_them(server, monkeypatch):
    loads, may_go, load = [], threading.Event(), ImageReader.load

    def slow_load(reader, image):
        loads.append(image.name)
        assert may_go.wait(60)
        load(reader, image)

    monkeypatch.setattr(ImageReader, "load", slow_load)
    first, second, third = (picture(30 + number) for number in range(3))
    with ThreadPoolExecutor() as threads:
        seen = threads.submit(server.post, CHAT, {"messages": [user(first, second, first)], "max_tokens": 1})
        wait_until(lambda: len(loads) == 2)
        server.post(CHAT, {"messages": [says("user", "é" * 200)], "max_tokens": 1, "user": "a" * 2**15})
        may_go.set()
        seen.result()
    server.post(CHAT, {"messages": [user(second, first, third)], "max_tokens": 1})
    assert sorted(loads) == [f"messages[0].content[{place}]" for place in range(3)]


def test_a_client_that_leaves_stops_its_fetch_and_frees_its_decoding(server, host, monkeypatch):
    is_loading, may_go, budget = threading.Event(), threading.Event(), server.model.budget
    monkeypatch.setattr(ImageReader, "load", lambda *_: is_loading.set() or may_go.wait(60))

    def leave_once(condition, url):
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as client:
            client.request("POST", CHAT, json.dumps({"messages": at(url)}))
            wait_until(condition)
        wait_until(lambda: server.post("/load", None) == {"server_load": 0})

    leave_once(lambda: host.seen and host.seen[-1][0] == "/silent/77", f"{host.url}/silent/77")
    leave_once(is_loading.is_set, data_url(picture(39)))
    assert budget.used > 3 * 160 * 120  # the thread has yet to end
    may_go.set()


def test_a_body_that_comes_before_its_request_begins_is_not_kept_claimed(server, monkeypatch):
    is_loading, may_go, budget, load = threading.Event(), threading.Event(), server.model.budget, ImageReader.load
    monkeypatch.setattr(ImageReader, "load", lambda *its: (is_loading.set(), may_go.wait(60), load(*its)))
    body = json.dumps({"messages": [user(picture(38))], "max_tokens": 1}).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=60) as client:
        client.sendall(head + body)
        wait_until(is_loading.is_set)
        used = budget.used
        client.sendall(head)
        server.post("/load", None)  # so that the headers are read apart from the body
        client.sendall(body)
        wait_until(lambda: budget.used > used)
        may_go.set()
        replies = b""
        while replies.count(b"finish_reason") < 2:
            replies += client.recv(2**16)
        wait_until(lambda: not budget.used)


def test_pictures_that_do_not_fit_the_budget_together_take_turns(server):
    flat = [data_url(Image.new("L", (1400, 1400), shade)) for shade in range(3)]  # each needs half of the budget
    assert server.post(CHAT, {"messages": at(*flat), "max_tokens": 1})["usage"]["prompt_tokens"] > 3 * 81


def test_the_memory_of_other_decodes_makes_a_picture_wait_and_costs_it_nothing(server, monkeypatch):
    budget, loaded, load = server.model.budget, [], ImageReader.load
    monkeypatch.setattr(ImageReader, "load", lambda reader, image: loaded.append(image) or load(reader, image))
    refusals, half = budget.num_refusals, budget.limit // 2

    def decoding(change):
        budget.count_transient(change)
        budget.take(change, ceiling=budget.limit)

    decoding(half)
    with ThreadPoolExecutor() as threads:
        large = threads.submit(server.post, CHAT, {"messages": at(data_url(Image.new("L", (1400, 1400), 9)))} | GREEDY)
        monkeypatch.setattr("monoserve.media.reader._counted", lambda *_: 1 / 0)  # a second decoding fails
        server.post(CHAT, {"messages": [user(picture(77))]} | GREEDY)
        assert len(loaded) == 1 and not large.done()
        decoding(-half)
        large.result()
    assert budget.num_refusals == refusals


def test_a_url_is_fetched_once_however_often_a_request_has_it(server, host):
    before = len(host.seen)
    server.post(CHAT, {"messages": at(*[f"{host.url}/a"] * 3)} | GREEDY)
    assert len(host.seen) == before + 1


def test_only_base64_may_take_a_body_beyond_the_limit_for_text(server, monkeypatch):
    monkeypatch.setattr(caller, "MAX_BODY_BYTES", 2**15)
    body = {"messages": [user("é", A, B)]} | GREEDY
    assert server.post(CHAT, body)["usage"]["completion_tokens"] == 6
    status, message = server.refusal(CHAT, body | {"user": "a " * 2**15})
    assert status == 413 and "apart from its images" in message


@pytest.mark.parametrize(
    ("before", "after", "is_lifted"),
    [("", "", True), ("/b\n", "\x01", True), ("é", "", False), ("", " ", False), ('é"', "", False), ("", '"é', False)],
)
def test_lifting_base64_out_of_a_body_changes_no_value(before, after, is_lifted):
    word = before + "A" * 2**16 + after
    value = {"a": ["😀", word, {word: word}], "b": [1] * 2**14, "c": "\\"}
    for escapes in (False, True):
        text = JsonText(json.dumps(value, ensure_ascii=escapes, separators=",:").encode()).without_base64()
        assert bodies.decode(text) == value and len(text.lifted) == 3 * is_lifted
