import json

import httpx
import pytest
from anthropic import Anthropic
from openai import OpenAI

from tests.support import templates


@pytest.fixture
def serve(mount):
    """A mount with a port. Its `client` is the official one, and `chat` is greedy and short."""
    clients, http = {}, httpx.Client(verify=False, timeout=100)

    def start(model="tiny-dense", *options):
        m = mount(model, *options, http=True)

        def connect(kind, url):
            """Each loads the system's certificates, which takes a while."""
            if (kind, url) not in clients:
                clients[kind, url] = kind(base_url=url, api_key="secret", max_retries=0)
            return clients[kind, url]

        def client():
            return connect(OpenAI, f"{m.url}/v1")

        def post(path, body, **headers):
            return http.post(f"{m.url}/v1/{path}", content=json.dumps(body), headers=headers)

        def chat(messages, **options):
            options = {"model": "any", "temperature": 0, "max_tokens": 32} | options
            return client().chat.completions.create(messages=messages, **options)

        m.client, m.chat, m.post = client, chat, post
        m.anthropic = lambda: connect(Anthropic, m.url)
        return m

    yield start
    for client in *clients.values(), http:
        client.close()


@pytest.fixture
def agent(serve, tmp_path):
    """A mount whose model has checkpoints, calls and reasoning."""
    return serve("tiny-hybrid", *templates.option(tmp_path, templates.REASONED))
