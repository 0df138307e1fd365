"""The chat templates in llama.cpp's source, read where they lie, and replies as they spell them."""

import json
import re
from functools import cache
from itertools import takewhile

from harness import PINNED_MODELS
from kvfs.chat.escaping import restore
from kvfs.chat.messages import Conversation
from kvfs.chat.reply import Reply, Tools
from kvfs.chat.template import Specials, Template

FILES = {path.stem: path for path in sorted(PINNED_MODELS.glob("templates/*.jinja"))}
assert FILES, "run scripts/fetch-source"
# These show no call that can be read back. Every other template must make the round trip.
WITHOUT_CALLS = [
    name
    for name in FILES
    if re.search(
        "tts|ASR|rwkv|translate|gemma-2|Phi-3|SmolLM3|granite-3.3|LFM2-8B|LFM2.5-Instruct|"
        "firefunction|r-plus|GigaChat3-|MiniMax-M3|Distill-Llama|functionary-medium-v3.2",
        name,
    )
]
WITH_CALLS = [name for name in FILES if name not in WITHOUT_CALLS]
# One of each shape, and of each oddity.
SHAPES = [
    *("Qwen-Qwen3-0.6B", "Qwen3.5-4B", "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V4", "Kimi-K3"),
    *("openai-gpt-oss-120b", "google-gemma-4-31B-it", "LFM2.5-8B-A1B", "muse-glimmer"),
    *("meta-llama-Llama-3.3-70B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"),
]
# What ends a generation in these models' vocabularies, where a plain turn does not show it.
TURN_ENDS = "<|call|>", "<|eom_id|>", "<|tool_response>", "<|calls|>", "<｜hy_eos:opensource｜>"  # noqa: RUF001
QUESTION = {"role": "user", "content": "What now?"}


@cache
def template(name):
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    return Template(FILES[name].read_text(), Specials(turn_ends=TURN_ENDS), ends)


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(*calls, **more):
    made = [
        {"id": f"call0000{number}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": made, **more}


def results(message):
    calls = message["tool_calls"]
    return [{"role": "tool", "tool_call_id": c["id"], "content": f"Done{c['id']}"} for c in calls]


def rendered(name, messages, tools=None, **variables):
    fields = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
    (text,) = template(name).render(Conversation.model_validate(fields), 0)
    return "".join(restore(text))


def shared_text(*texts):
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return "".join(column[0] for column in columns)


def spoken(name, message, tools=None):
    """The prompt, as far as history has it too, and the rest of a reply up to its end."""

    def history(reply):
        messages = template(name)._learnt[0]([m.for_template() for m in conversation(reply)])
        given = tools and template(name)._learnt[0].tools(tools)
        text = template(name)._run(messages, given, 0, {"add_generation_prompt": False})
        return text.rpartition(QUESTION["content"])[2]

    def conversation(reply):
        return Conversation.model_validate({"messages": [QUESTION, reply]}).messages

    prompt, text = (
        rendered(name, [QUESTION], tools).rpartition(QUESTION["content"])[2],
        history(message),
    )
    shared = re.sub(r"<[^>]*$", "", shared_text(prompt, text))
    ending = history({"role": "assistant", "content": "Plain"}).partition("Plain")[2]
    ending = "<|END_OF_TURN_TOKEN|>" if "Cohere" in name else ending.strip()
    last = re.findall(r"<[^<>]*>$|.+", ending[max(ending.rfind("<"), 0) :])
    ends = "|".join(map(re.escape, [*TURN_ENDS, *last]))
    return shared, re.split(ends, text.removeprefix(shared))[0]


def read(name, pieces, schemas=None, prompt="", cut=False, **settings):
    """As reasoning, content and calls. What was streamed must add up to the same."""
    form, tools = template(name).format, schemas and Tools(schemas, str)
    reply = Reply(form, tools, is_reasoning=form.frame.is_open(prompt), **settings)
    for piece in pieces:
        reply.feed(piece)
    reply.feed("", last=True, cut=cut)
    message, streamed = reply.message(), {}
    for part in reply.parts:
        if hasattr(part, "number"):
            streamed[part.number] = streamed.get(part.number, "") + part.text
    assert all(call.function.arguments in streamed.values() for call in reply.calls)
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in reply.calls]
    return message.reasoning_content, message.content, calls
