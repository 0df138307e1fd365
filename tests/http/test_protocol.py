import json
import os
import socket
from contextlib import ExitStack

import httpx
import openai
import pytest

from harness import chatml, turn, wait_until
from tests.support import cached, said, scripted, text

HELLO = [turn("user", "Hello")]


def test_chat_whole_and_streamed(serve):
    m = serve()
    whole = m.chat(HELLO)
    assert m.cold.agrees(chatml(HELLO), said(whole))
    assert (whole.model, whole.choices[0].finish_reason) == ("any", "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, cached(whole)) == (24, 32, 0)
    *chunks, usage = m.chat(HELLO, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == said(whole)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (usage.choices, cached(usage)) == ([], 23)


@pytest.mark.filterwarnings("ignore:deprecated")  # says the client, of this endpoint
def test_completions_of_text_and_of_token_ids(serve):
    m = serve()
    ids = [*m.cold.tokenize(text(300)), 0xFE, 0xC3]  # not what any text tokenizes to

    def complete(prompt, **options):
        create = m.client().completions.create
        return create(model="any", prompt=prompt, max_tokens=32, temperature=0, **options)

    answer = complete(text(400, 1)).choices[0].text
    assert m.cold.agrees(text(400, 1), answer)
    assert (
        "".join(chunk.choices[0].text for chunk in complete([text(400, 1)], stream=True)) == answer
    )
    assert m.cold.agrees(ids, complete(ids).choices[0].text)
    m.restart()
    assert cached(complete(ids)) == len(ids) - 1
    assert cached(complete(text(400, 1) + answer + "more")) == 432


def test_sampling_options(serve):
    m = serve()
    greedy = m.cold.answer(chatml(HELLO), 32)
    stopped = m.chat(HELLO, stop=["never", greedy[10:13]])
    assert (said(stopped), stopped.choices[0].finish_reason) == (greedy[:10], "stop")
    assert said(m.chat(HELLO, max_tokens=None, max_completion_tokens=3)) == greedy[:3]
    assert said(m.chat(HELLO, temperature=2, top_p=0)) == greedy
    seeded = [said(m.chat(HELLO, temperature=2, seed=seed)) for seed in (7, 7, 8)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert said(m.chat(HELLO, logit_bias={str(ord("z")): 100})) == "z" * 32
    for penalty in "frequency_penalty", "presence_penalty":
        varied, same = (set(said(m.chat(HELLO, max_tokens=99, **{penalty: p}))) for p in (2, -2))
        assert len(varied) > len(same)
    schema = {"type": "array", "items": {"enum": ["up", "down"]}, "minItems": 2, "maxItems": 2}
    shape = {"type": "json_schema", "json_schema": {"name": "moves", "schema": schema}}
    moves = json.loads(said(m.chat(HELLO, response_format=shape, max_tokens=200)))
    assert len(moves) == 2 and set(moves) <= {"up", "down"}
    assert said(m.chat(HELLO, response_format={"type": "json_object"})).startswith("{")
    assert said(m.chat(HELLO, **scripted("né 世"))) == "né 世"


def test_models_health_and_metrics(serve):
    m = serve()
    assert [model.id for model in m.client().models.list()] == ["tiny-dense"]
    assert httpx.get(f"{m.url}/health").json() == {"status": "ok"}
    m.chat(HELLO)
    metrics = httpx.get(f"{m.url}/metrics").text
    assert "# TYPE kvfs_generated_tokens_total counter\nkvfs_generated_tokens_total 32\n" in metrics
    assert "# TYPE kvfs_used_bytes gauge\n" in metrics


def test_what_cannot_be_served_gets_a_400_that_says_so(serve):
    m = serve("tiny-dense", "-c", 512)
    image = [turn("user", [{"type": "image_url", "image_url": {"url": "data:,"}}])]
    tools = [{"type": "function", "function": {"name": "f"}}]
    for messages, options, cause in [
        (image, {}, "cannot use a part of type image_url"),
        (HELLO, {"n": 2}, "n=2 is not supported"),
        (HELLO, {"top_logprobs": 99}, "top_logprobs"),
        (HELLO, {"tools": tools}, "does not show how a call"),
        (HELLO, {"tool_choice": "required"}, "there are no tools"),
        (HELLO, {"temperature": -1}, "temperature"),
        ([], {}, "at least one message"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            m.chat(messages, **options)
    with pytest.raises(openai.BadRequestError) as caught:
        m.chat([turn("user", text(600))], stream=True)
    assert caught.value.code == "context_length_exceeded"
    for body in (
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt": [99999]}',
        b'{"prompt": ""}',
        b'{"prompt": [-1]}',
    ):
        response = httpx.post(f"{m.url}/v1/completions", content=body)
        assert response.status_code == 400, body
        assert response.json()["error"]["type"] == "invalid_request_error"
    assert httpx.get(f"{m.url}/v1/embeddings").json()["error"]["code"] == "not_found"


def test_foreign_hosts_and_origins_and_wrong_keys_are_refused(serve):
    m = serve("tiny-dense", "--api-key", "secret")

    def status(**headers):
        headers = {"authorization": "Bearer secret"} | headers
        return httpx.get(f"{m.url}/v1/models", headers=headers).status_code

    assert status() == status(host="localhost:1", origin="http://localhost:3000") == 200
    assert status(host="evil.example") == status(host="127.0.0.1.evil.example") == 403
    assert status(origin="https://evil.example") == status(origin="null") == 403
    assert status(authorization="Bearer wrong") == status(authorization="") == 401
    assert httpx.get(f"{m.url}/metrics").status_code == 401
    assert len(said(m.chat(HELLO))) == 32


def post(m, body, length=None):
    connection = socket.create_connection(("127.0.0.1", m.port), timeout=30)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n"
    connection.sendall(head.format(length or len(body)).encode() + body)
    return connection


def test_a_huge_body_and_a_full_queue_are_refused_at_once(serve):
    m = serve()
    with post(m, b"{", 10 * 2**30) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with ExitStack() as connections:
        for _ in range(256):
            connections.enter_context(post(m, b'{"prompt": "Go", "temperature": 0}'))
        wait_until(lambda: m.stat("running_jobs") + m.stat("waiting_jobs") == 256)
        with pytest.raises(openai.RateLimitError):
            m.chat(HELLO)
    wait_until(lambda: m.stat("running_jobs") + m.stat("waiting_jobs") == 0)
    assert len(said(m.chat(HELLO))) == 32


@pytest.mark.parametrize(("model", "stream"), [("tiny-dense", True), ("tiny-hybrid", False)])
def test_a_disconnect_cancels_the_request_and_keeps_finished_chunks(serve, model, stream):
    m, body = serve(model), {"prompt": text(30000), "stream": stream}
    with post(m, json.dumps(body).encode()) as connection:
        wait_until(lambda: m.stat("computed_tokens") > 2000)
        received = b""
        while stream and b"data:" not in received:
            received += connection.recv(4096)
        assert m.stat("generated_tokens") == 0
    m.settle()
    computed = m.stat("computed_tokens")
    assert computed < 30000
    m.restart()
    (conversation,) = (m / "auto").iterdir()
    assert m.status(conversation) == f"partial {computed // 256 * 256}/30000"


def test_a_closed_connection_gives_its_descriptor_back(serve):
    def descriptors():
        return len(os.listdir(f"/proc/{m.daemon.pid}/fd"))

    m = serve()
    before = descriptors()
    m.sh(f"for n in {{1..30}}; do curl -sf {m.url}/health; done")
    wait_until(lambda: descriptors() <= before + 2, 5)


def test_a_million_errors_cost_no_more_than_one(serve):
    m = serve()
    before, many = m.memory(), range(1_100_000)
    for path, body in [
        ("completions", {"prompt": [-1 for _ in many]}),
        ("completions", {"prompt": "a", "logit_bias": dict.fromkeys(many, 999)}),
        ("completions", {"prompt": "a", "stop": [0 for _ in many]}),
        ("chat/completions", {"messages": [0 for _ in many]}),
    ]:
        assert m.post(path, body).status_code == 400
    assert m.memory() - before < 300 * 2**20
