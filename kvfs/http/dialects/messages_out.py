"""Replies of Anthropic's Messages API."""

import json
import secrets

from kvfs.http.failures import Failure
from kvfs.http.writing import CALL, Block, BlockWriter, Events, Json

# Clients hand it back with the reasoning, and drop reasoning that has none. It proves nothing.
_SIGNATURE = "a3Zmcw=="
# Claude Code hangs up after ten minutes of nothing but pings. Few others ever wait this long.
_PINGS_A_DELTA = 120
_GOING_ON = {"stop_reason": None, "stop_sequence": None}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning_content": ("thinking_delta", "thinking"),
    CALL: ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    _waits = 0

    def whole(self) -> Json:
        return self._message([*map(_block, self.whole_blocks())]) | self._ending()

    def begin(self) -> Events:
        message = self._message([]) | _GOING_ON
        message |= {"usage": self._usage() | {"output_tokens": 0}}
        yield {"type": "message_start", "message": message}

    def wait(self) -> Events:
        yield {"type": "ping"}
        self._waits += 1
        if self._waits % _PINGS_A_DELTA == 0:
            yield {"type": "message_delta", "delta": _GOING_ON, "usage": self._usage()}

    def open(self, block: Block) -> Events:
        empty = _block(block) | ({"signature": ""} if block.kind == "reasoning_content" else {})
        yield {"type": "content_block_start", "index": block.number, "content_block": empty}

    def add(self, block: Block, text: str) -> Events:
        kind, key = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, key: text})

    def close(self, block: Block) -> Events:
        if block.kind == "reasoning_content":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.number}

    def end(self) -> Events:
        yield from self.close_last()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def fail(self, failure: Failure) -> Events:
        yield failure.for_anthropic()

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        return head | {"model": self.model, "content": content, "usage": self._usage()}

    def _ending(self) -> Json:
        reason = _REASONS[self.answer.finish_reason or "stop"]
        stop = self.answer.reply.stopped_at if reason == "end_turn" else None
        return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.answer.prompt_tokens - self.answer.cached_tokens,
            "cache_read_input_tokens": self.answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.answer.usage.generated_tokens,
        }


def _block(block: Block) -> Json:
    if block.kind == CALL:
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.number, "delta": delta}
