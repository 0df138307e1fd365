"""A proxy that makes a random model say what a script says, by adding a grammar to each request."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx

from tests.support import pinned

ASIDE = "<summary>Going on</summary>"  # a title, or a summary


class Turn(NamedTuple):
    body: dict
    status: int
    scripted: bool
    prompt: int  # tokens
    computed: int
    idle: int  # computed after the reply


class Puppet(ThreadingHTTPServer):
    def __init__(self, mount, template):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.mount, self.template, self.script, self.turns = mount, template, [], []
        self.one_at_a_time = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def spelt(self, reply):
        """A text or a call, as the template writes it. A grammar leaves no open reasoning."""
        said = {"role": "assistant", "content": reply}
        message = said if isinstance(reply, str) else pinned.calling(reply)
        frame, tools = pinned.template(self.template).format.frame, None
        if not isinstance(reply, str):
            tools = [pinned.tool(reply[0], {"type": "object", "properties": {}})]
        message |= {"reasoning_content": "Let me see."} if frame.says else {}
        text = pinned.spoken(self.template, message, tools)[1]
        return text if frame.says else text.rpartition(frame.thought)[2].lstrip()


def _is_aside(body):
    messages = body.get("messages") or body["input"]
    first, last = (json.dumps(message).lower() for message in (messages[0], messages[-1]))
    return "title generator" in first or ("<summary>" in last and "text only" in last)


def _usage(reply):
    """The prompt's tokens, and those of them that were not cached, in any protocol."""
    counts = {name: int(count) for name, count in re.findall(r'"(\w+)_tokens":(\d+)', reply)}
    prompt = counts.get("prompt", counts.get("input", 0)) + counts.get("cache_read_input", 0)
    return prompt, prompt - counts.get("cached", counts.get("cache_read_input", 0))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        puppet, m = self.server, self.server.mount
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with puppet.one_at_a_time:
            counts = "count_tokens" in self.path
            scripted = bool(puppet.script) and not (counts or _is_aside(body))
            text = puppet.spelt(puppet.script[0] if scripted else ASIDE)
            before = m.stat("computed_tokens")
            grammar = {"grammar": f"root ::= {json.dumps(text)}"}
            reply = httpx.post(m.url + self.path, json=body | grammar, timeout=900)
            m.settle()
            if not counts:
                prompt, computed = _usage(reply.text)
                idle = m.stat("computed_tokens") - before - computed
                puppet.turns.append(Turn(body, reply.status_code, scripted, prompt, computed, idle))
            del puppet.script[: scripted and reply.is_success]
        self.send_response(reply.status_code)
        self.send_header("content-type", reply.headers["content-type"])
        self.end_headers()
        self.wfile.write(reply.content)

    def log_message(self, *arguments):
        pass
