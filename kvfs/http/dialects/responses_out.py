"""Replies of OpenAI's Responses API."""

import time
from collections.abc import Mapping
from itertools import count

from kvfs.chat.messages import Function
from kvfs.http.dialects.responses_tools import INPUT, Offered
from kvfs.http.failures import Failure
from kvfs.http.writing import CALL, Block, BlockWriter, Events, Json
from kvfs.runner.answer import Answer

_UNLESS_ASKED: Json = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
# What the events of an item's text are called, and the key of all of that text.
_STREAMS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_summary_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", INPUT),
}
# The same for the part that holds the text, with the list that it is in.
_PARTS = {
    "message": ("content_part", "content"),
    "reasoning": ("reasoning_summary_part", "summary"),
}


class ResponseWriter(BlockWriter):
    def __init__(
        self, answer: Answer, model: str, head: Json, tools: Mapping[str, Offered]
    ) -> None:
        """`head` is the response's id, and what it repeats of the request."""
        super().__init__(answer, model)
        self._head: Json = {"object": "response", "created_at": int(time.time()), "model": model}
        self._head |= _UNLESS_ASKED | head
        self._tools, self._numbers = tools, count()

    def whole(self) -> Json:
        return self._ended(self.whole_blocks())

    def begin(self) -> Events:
        yield self._event("created", response=self._response("in_progress"))
        yield from self.wait()

    def wait(self) -> Events:
        yield self._event("in_progress", response=self._response("in_progress") | {"tools": []})

    def open(self, block: Block) -> Events:
        item = self._item(block) | {"status": "in_progress"}
        lists: Json = {key: [] for key in ("content", "summary") if key in item}
        yield self._event("output_item.added", output_index=block.number, item=item | lists)
        yield from self._part(block, "added")

    def add(self, block: Block, text: str) -> Events:
        block.odds += (odds := self.new_odds() or [])
        if self._kind(block) != "custom_tool_call":  # whose text is still inside JSON
            yield self._text(block, "delta", odds, delta=text)

    def close(self, block: Block) -> Events:
        item, kind = self._item(block), self._kind(block)
        text = item[INPUT] if kind == "custom_tool_call" else block.text
        if kind == "custom_tool_call":
            yield self._text(block, "delta", [], delta=text)
        yield self._text(block, "done", block.odds, **{_STREAMS[kind][1]: text})
        yield from self._part(block, "done")
        yield self._event("output_item.done", output_index=block.number, item=item)

    def end(self) -> Events:
        yield from self.close_last()
        response = self._ended(self.blocks)
        yield self._event(response["status"], response=response)

    def fail(self, failure: Failure) -> Events:
        error = {"code": "server_error", "message": failure.message}
        yield self._event("failed", response=self._response("failed") | {"error": error})

    # The response

    def _response(self, status: str) -> Json:
        blanks = dict.fromkeys(["error", "incomplete_details", "usage"])
        return self._head | {"status": status, "output": []} | blanks

    def _ended(self, blocks: list[Block]) -> Json:
        cut, answer = self.answer.finish_reason == "length", self.answer
        generated = answer.usage.generated_tokens
        return self._response("incomplete" if cut else "completed") | {
            "output": [*map(self._item, blocks)],
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": self.answer.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": generated,
                "output_tokens_details": {"reasoning_tokens": answer.generation.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + generated,
            },
        }

    # Its items

    def _kind(self, block: Block) -> str:
        if block.kind != CALL:
            return "message" if block.kind == "content" else "reasoning"
        is_custom = block.name in self._tools and self._tools[block.name].tool.type == "custom"
        return "custom_tool_call" if is_custom else "function_call"

    def _item_id(self, block: Block) -> str:
        return f"item_{self._head['id'].partition('_')[2]}_{block.number}"

    def _item(self, block: Block) -> Json:
        kind, text = self._kind(block), block.text
        status = "completed" if self.is_whole(block) else "incomplete"
        item: Json = {"id": self._item_id(block), "type": kind, "status": status}
        if kind == "message":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": block.odds}
            return item | {"role": "assistant", "content": [part]}
        if kind == "reasoning":  # some clients read only the one, and some only the other
            return item | {
                "summary": [{"type": "summary_text", "text": text}],
                "content": [{"type": "reasoning_text", "text": text}],
            }
        item |= {"call_id": block.id, "name": block.name}
        if (called := self._tools.get(block.name)) and called.namespace:
            item |= {"namespace": called.namespace, "name": called.tool.name}
        if kind == "function_call":
            return item | {"arguments": text}
        given = Function(name=block.name, arguments=text).parsed().get(INPUT, text)
        return item | {INPUT: given if isinstance(given, str) else text}

    # Events

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _within(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.number}
        kind = self._kind(block)
        return place | {f"{_PARTS[kind][1]}_index": 0} if kind in _PARTS else place

    def _text(self, block: Block, step: str, odds: list[Json], **text: str) -> Json:
        more: Json = {"logprobs": odds} if block.kind == "content" else {}
        name = f"{_STREAMS[self._kind(block)][0]}.{step}"
        return self._event(name, **self._within(block), **text, **more)

    def _part(self, block: Block, step: str) -> Events:
        if (kind := self._kind(block)) in _PARTS:
            name, key = _PARTS[kind]
            part = self._item(block)[key][0]
            yield self._event(f"{name}.{step}", **self._within(block), part=part)
