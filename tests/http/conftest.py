import json

import anthropic
import httpx
import openai
import pytest

from tests.support import templates


@pytest.fixture
def serve(mount):
    """A mount with a port. Its `client` is the official one, and `chat` is greedy and short."""
    # Without verification, since loading the system's certificates takes a while.
    http = httpx.Client(verify=False, timeout=100)
    lines = {sdk: sdk.DefaultHttpxClient(verify=False) for sdk in (openai, anthropic)}

    def start(model="tiny-dense", *options):
        m = mount(model, *options, http=True)

        def connect(kind, sdk, url):
            return kind(base_url=url, api_key="secret", max_retries=0, http_client=lines[sdk])

        def client():
            return connect(openai.OpenAI, openai, f"{m.url}/v1")

        def post(path, body, **headers):
            return http.post(f"{m.url}/v1/{path}", content=json.dumps(body), headers=headers)

        def chat(messages, **options):
            options = {"model": "any", "temperature": 0, "max_tokens": 32} | options
            return client().chat.completions.create(messages=messages, **options)

        m.client, m.chat, m.post = client, chat, post
        m.anthropic = lambda: connect(anthropic.Anthropic, anthropic, m.url)
        return m

    yield start
    for line in *lines.values(), http:
        line.close()


@pytest.fixture
def agent(serve, tmp_path):
    """A mount whose model has checkpoints, calls and reasoning."""
    return serve("tiny-hybrid", *templates.option(tmp_path, templates.REASONED))
