"""The content of clients' messages, of which a model can be shown only the text."""

from typing import Annotated, Any, NoReturn

from pydantic import BeforeValidator, Field, model_validator

from kvfs.chat.messages import Message, ToolCall
from kvfs.errors import BadInput
from kvfs.http.writing import Json

MEDIA = {
    **dict.fromkeys(["image", "image_url", "input_image"], "an image"),
    **dict.fromkeys(["input_audio", "audio_url"], "a recording"),
    **dict.fromkeys(["input_video", "video_url"], "a video"),
    **dict.fromkeys(["document", "file", "input_file", "container_upload"], "a file"),
}
# For a field that is a list of parts, or just a text.
OR_TEXT = BeforeValidator(lambda given: [text_part(given)] if isinstance(given, str) else given)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def left_out(what: str) -> str:
    return f"[Here was {what}, which you cannot be shown: you read text only.]"


class Said(Message):
    """An agent sends its whole history every time, so one refusal would be for good."""

    unshown: Annotated[str | None, Field(exclude=True)] = None  # the type of a user's part

    @model_validator(mode="before")
    @classmethod
    def _tell_of_media(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(fields.get("content"), list)):
            return fields
        parts, unshown = [], None
        for part in fields["content"]:
            if isinstance(part, dict) and (kind := str(part.get("type"))) in MEDIA:
                part, unshown = text_part(left_out(MEDIA[kind])), kind
            parts.append(part)
        return fields | {
            "content": parts,
            "unshown": unshown if fields.get("role") == "user" else None,
        }

    def refuse(self) -> NoReturn:
        raise BadInput(f"kvfs reads text only, and cannot use a part of type {self.unshown}")


def said(role: str, parts: list[Json], **more: Any) -> Said:
    return Said.model_validate({"role": role, "content": parts, **more})


def assistant(parts: list[Json], thoughts: list[str], calls: list[ToolCall]) -> Said:
    """Its blocks are pieces of one text."""
    content = "".join(said("assistant", [part]).content for part in parts)
    reasoning = "".join(thoughts) or None
    return Said(
        role="assistant", content=content, reasoning_content=reasoning, tool_calls=calls or None
    )
