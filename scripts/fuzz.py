"""Coverage-guided fuzzing of the parsers that read untrusted bytes. Needs `pip install atheris`.

Usage: python scripts/fuzz.py blob|reply [-max_total_time=SECONDS]
"""

import json
import sys
from contextlib import suppress

import atheris

from harness import PINNED_MODELS

with atheris.instrument_imports(include=["kvfs"]):
    from kvfs.chat.reply import Reply, Tools
    from kvfs.chat.spelling import markers
    from kvfs.chat.template import Specials, Template
    from kvfs.errors import BadBlob
    from kvfs.store.blob import pack_head, parse_head
    from kvfs.store.keys import Fingerprint, Kind, Label

FINGERPRINT = Fingerprint.of({"weights": "0", "flash_attn": True})
HEAD = pack_head(FINGERPRINT, Label(Kind.CHUNK, FINGERPRINT.key, 256, bytes(8)), b"")
SCHEMAS = {"f": {"properties": {"s": {"anyOf": [{"type": "string"}]}, "n": {"type": "integer"}}}}
TEMPLATES = [
    *("Qwen-Qwen3-0.6B", "Qwen3.5-4B", "GLM-4.7-Flash", "openai-gpt-oss-120b"),
    *("google-gemma-4-31B-it", "LFM2.5-8B-A1B", "mistralai-Mistral-Nemo-Instruct-2407"),
]
ENDS = {"bos_token": "<s>", "eos_token": "</s>"}
FORMATS = [
    Template((PINNED_MODELS / f"templates/{name}.jinja").read_text(), Specials(), ENDS).format
    for name in TEMPLATES
]
VALUES = ["f", "s", "n", '"', "'", *"{}[](),:=", '{"s":', "1e999", "\\ud800", "None", "\n"]


def blob(data):
    """Overwrites parts of a valid head. Only `BadBlob` may come of it."""
    damaged = bytearray(HEAD)
    for place, value in zip(data[::2], data[1::2], strict=False):
        damaged[place % len(damaged)] = value
    for candidate in data, bytes(damaged):
        with suppress(BadBlob):
            head = parse_head(candidate)
            assert len(head.label.key) == 20 and head.label.name
            FINGERPRINT.difference(head.fingerprint).encode(errors="backslashreplace")


def reply(data):
    """Nothing may be raised, arguments are JSON, and the cuts must not matter."""
    form, results = FORMATS[sum(data[:1]) % len(FORMATS)], []
    words = [*(f"{opens}f{form.calls.head}" for opens in form.calls.opens), *VALUES]
    words += [*form.markers.split(), *markers(form.markers)]
    pieces = [words[byte % len(words)] if byte > 127 else chr(byte) for byte in data[1:]]
    for cut in pieces, ["".join(pieces)]:
        parser = Reply(form, Tools(SCHEMAS, str))
        for piece in cut:
            parser.feed(piece)
        parser.feed("", last=True)
        message = parser.message()
        calls = [json.loads(c.function.arguments, parse_constant=int) for c in parser.calls]
        results.append((message.content, message.reasoning_content, calls))
    assert results[0] == results[1], pieces


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], {"blob": blob, "reply": reply}[sys.argv[1]])
    atheris.Fuzz()
