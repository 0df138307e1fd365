"""One conversation through the official client of each protocol."""

import json
from typing import NamedTuple


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of ids, names and arguments
    ending: str
    prompt: int
    cached: int


class Chat:
    endings = "tool_calls", "stop", "length"

    def __init__(self, m, system, tools):
        self.m, self.system, self.tools, self.history = m, system, tools, []

    def user(self, text):
        self.history.append({"role": "user", "content": text})

    def result(self, call_id, text):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def reply(self, stream, schema=None, max_tokens=999, **options):
        request = {"model": "m", "max_tokens": max_tokens, "extra_body": options}
        request["messages"] = [{"role": "system", "content": self.system}, *self.history]
        request["tools"] = [{"type": "function", "function": tool} for tool in self.tools]
        if schema:
            form = {"name": "answer", "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": form}
        completions = self.m.client().chat.completions
        if stream:
            with completions.stream(**request) as events:
                whole = events.until_done().current_completion_snapshot
        else:
            whole = completions.create(**request)
        message, usage = whole.choices[0].message, whole.usage
        self.history.append(message.model_dump(exclude_none=True))
        calls = [
            (c.id, c.function.name, json.loads(c.function.arguments))
            for c in message.tool_calls or ()
        ]
        return Said(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            calls,
            whole.choices[0].finish_reason,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
        )


class Messages(Chat):
    endings = "tool_use", "end_turn", "max_tokens"

    def result(self, call_id, text):
        self.user([{"type": "tool_result", "tool_use_id": call_id, "content": text}])

    def request(self):
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in self.tools
        ]
        return {"model": "m", "system": self.system, "messages": self.history, "tools": tools}

    def reply(self, stream, schema=None, max_tokens=999, **options):
        request = self.request() | {"max_tokens": max_tokens, "extra_body": options}
        if schema:
            request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if stream:
            with self.m.anthropic().messages.stream(**request) as events:
                whole = events.get_final_message()
        else:
            whole = self.m.anthropic().messages.create(**request)
        self.history.append({"role": "assistant", "content": whole.content})
        cached = whole.usage.cache_read_input_tokens
        return Said(
            "".join(block.thinking for block in whole.content if block.type == "thinking"),
            "".join(block.text for block in whole.content if block.type == "text"),
            [(b.id, b.name, b.input) for b in whole.content if b.type == "tool_use"],
            whole.stop_reason,
            whole.usage.input_tokens + cached,
            cached,
        )


class Responses(Chat):
    endings = "completed", "completed", "incomplete"

    def result(self, call_id, text):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})

    def reply(self, stream, schema=None, max_tokens=999, **options):
        request = {"model": "m", "instructions": self.system, "input": self.history}
        request |= {"max_output_tokens": max_tokens, "extra_body": options}
        request["tools"] = [{"type": "function", "strict": False, **tool} for tool in self.tools]
        if schema:
            request["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
        if stream:
            with self.m.client().responses.stream(**request) as events:
                *_, last = events
            whole = last.response
        else:
            whole = self.m.client().responses.create(**request)
        self.history += whole.output
        calls = (item for item in whole.output if item.type == "function_call")
        return Said(
            "".join(item.summary[0].text for item in whole.output if item.type == "reasoning"),
            whole.output_text,
            [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
            whole.status,
            whole.usage.input_tokens,
            whole.usage.input_tokens_details.cached_tokens,
        )


DIALECTS = Chat, Messages, Responses
PATHS = "chat/completions", "messages", "responses"


def body(path, words="Hello", **more):
    """The least that a protocol takes."""
    key = "input" if path == "responses" else "messages"
    return {key: [{"role": "user", "content": words}], "max_tokens": 8, "temperature": 0} | more


def events(response):
    """Of a stream, in which each names its type twice, if at all."""
    found = []
    for block in response.text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        name, _, data = block.rpartition("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name.removeprefix("event: ") == found[-1].get("type", "")
    return found


def call(name, **arguments):
    made = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{made}\n</tool_call>"


def exactly(reply):
    return f"root ::= {json.dumps(reply, ensure_ascii=False)}"


def shown(m):
    """What the model read in the conversation that was written last."""
    last = max((m / "auto").glob("*/messages.json"), key=lambda file: file.stat().st_mtime_ns)
    return last.with_name("text").read_text()
