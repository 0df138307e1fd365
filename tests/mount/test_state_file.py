import errno
import os
import subprocess

import httpx
import numpy as np
import pytest

from cold import TOLERANCE
from harness import BUILD, free_port, model_path, wait_until
from tests.support import DENSE_AND_HYBRID, TINY, fails_with, text

LLAMA_SERVER = BUILD / "llama-server/bin/llama-server"


@pytest.mark.parametrize("model", TINY)
def test_llama_cpp_loads_state_bin_straight_from_the_mount(mount, model):
    m = mount(model)
    m.write("a", text(700))
    m.restart()
    assert "state.bin" not in os.listdir(m / "a")
    used, more = m.stat("used_bytes"), m.cold.tokenize("Q:")
    expected = m.cold.logits(m.cold.tokenize(text(700)) + more)
    m.cold.reset()
    assert m.cold.load_file(m / "a/state.bin") == m.cold.tokenize(text(700))
    assert np.abs(m.cold.decode(more) - expected).max() < TOLERANCE
    with open(m / "a/state.bin", "rb") as state:
        assert os.fstat(state.fileno()).st_size == len(state.read()) <= m.stat("used_bytes") - used
    wait_until(lambda: m.stat("used_bytes") == used)


def test_state_bin_needs_a_fully_cached_prefix_and_room(mount):
    m = mount("tiny-dense", "--quota", "1M")
    m.write("a", text(700))
    with fails_with(errno.EDQUOT):
        (m / "a/state.bin").read_bytes()
    assert m.status("a") == "ready"
    m.sh("rm a/chunks/000001.kv")
    with fails_with(errno.ENODATA):
        (m / "a/state.bin").read_bytes()


@pytest.mark.skipif(not LLAMA_SERVER.exists(), reason="scripts/build-peers has not been run")
@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_llama_server_restores_it_and_evaluates_only_the_new_tokens(mount, model):
    m, port = mount(model), free_port()
    m.write("a", text(700))
    command = [LLAMA_SERVER, "-m", model_path(model), "-c", "2048", "-fa", "on", "-t", "1"]
    command += ["--port", str(port), "--slot-save-path", f"{m / 'a'}/"]
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=8)
    )
    with client, subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: client.get("/health").is_success)
            restored = client.post("/slots/0?action=restore", json={"filename": "state.bin"})
            assert restored.json().get("n_restored") == 700, restored.text
            request = {"prompt": text(700) + "Q:", "id_slot": 0, "n_predict": 32, "temperature": 0}
            reply = client.post("/completion", json=request).json()
        finally:
            server.kill()
    assert reply["timings"]["prompt_n"] == 2
    assert m.cold.agrees(text(700) + "Q:", reply["content"])
