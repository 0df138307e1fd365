import pytest
from openai import OpenAI


@pytest.fixture
def serve(mount):
    """A mount with a port. Its `client` is the official one, and `chat` is greedy and short."""
    clients = []

    def start(model="tiny-dense", *options):
        m = mount(model, *options, http=True)

        def client():
            clients.append(OpenAI(base_url=f"{m.url}/v1", api_key="secret", max_retries=0))
            return clients[-1]

        def chat(messages, **options):
            options = {"model": "any", "temperature": 0, "max_tokens": 32} | options
            return client().chat.completions.create(messages=messages, **options)

        m.client, m.chat = client, chat
        return m

    yield start
    for client in clients:
        client.close()
