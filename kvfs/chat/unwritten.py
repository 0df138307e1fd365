"""What models do that their templates do not show."""

from dataclasses import replace

from kvfs.chat.format import Format
from kvfs.chat.spelling import CHANNEL

_HARMONY_CALL = "to=functions."
_PYTHON_TAG = "<|python_tag|>"


def with_unwritten(form: Format, source: str) -> Format:
    frame, calls = form.frame, form.calls
    if frame.says == ("<|channel|>final<|message|>",):
        # gpt-oss talks between its calls, and names a call's channel first as often as last.
        others = "<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"
        frame = replace(frame, says=(*frame.says, *others))
        if calls and calls.opens == (_HARMONY_CALL,):
            channels = (f"<|channel|>{name} {_HARMONY_CALL}" for name in ("commentary", "analysis"))
            calls = replace(calls, opens=(_HARMONY_CALL, *channels), head=f"{CHANNEL}<|message|>")
    if calls and calls.opens[0].startswith("{") and _PYTHON_TAG in source:
        bare = calls.opens[0], '{"type": "function", ' + calls.opens[0][1:]
        calls = replace(calls, opens=(*bare, *(_PYTHON_TAG + opens for opens in bare)))
    return Format(frame, calls)
