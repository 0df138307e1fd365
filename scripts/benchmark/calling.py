"""What it costs to hold calls to their schemas."""

import json
import random

from benchmark.common import Row, timed
from benchmark.serving import GENERATED, NEVER_END
from harness import PINNED_MODELS, turn


def tools(bench):
    """SmolLM2's own template has no calls, so it is given Qwen's."""
    template = PINNED_MODELS / "templates/Qwen-Qwen2.5-7B-Instruct.jinja"
    with bench.mount("smollm2", "--chat-template-file", template, http=True) as m:
        url, text = f"{m.url}/v1/chat/completions", {"type": "string", "minLength": 5000}
        tool = _tool("write", {"properties": {"text": text}, "required": ["text"]})
        request = {"messages": [turn("user", "Write a long story.")], "tools": [tool]}
        request |= {"max_tokens": GENERATED, "logit_bias": NEVER_END, "draft": False}

        def generating(**more):
            def run():
                seconds = timed(lambda: bench.stream(url, **request, **more))
                m.settle()
                return seconds

            run()
            return run

        # A plain completion of as many tokens after the same prompt has no constraint at all.
        held = generating(), generating(tool_choice="required")
        prompt = next((m / "auto").glob("*/text")).read_text().rpartition("assistant\n")[0]
        plain = {
            "prompt": f"{prompt}assistant\n",
            "max_tokens": GENERATED,
            "logit_bias": NEVER_END,
            "draft": False,
        }

        def free():
            seconds = timed(lambda: bench.stream(f"{m.url}/v1/completions", **plain))
            m.settle()
            return seconds

        *times, floor = bench.medians(*held, free, repeats=3 * bench.repeats)
    for what, seconds in zip(("text that may open a call", "a call"), times, strict=True):
        yield Row(
            f"Generating {GENERATED} tokens of {what}",
            seconds,
            floor,
            "s",
            "unconstrained",
            "within",
            1.05,
        )
    yield from _many_tools(bench)


def _tool(name, parameters):
    parameters = {"type": "object", **parameters}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _many_tools(bench):
    """Against the same request with a trivial grammar, which renders them and sets nothing up."""
    rng, kinds = random.Random(0), [{"type": kind} for kind in ("string", "integer", "boolean")]
    kinds += [{"enum": ["a", "b", "c"]}, {"type": "array", "items": {"type": "string"}}]
    words = {"description": "What this is for, and when to leave it out. " * 2}
    offered = []
    for number in range(60):
        properties = {f"option_{n}": rng.choice(kinds) | words for n in range(rng.randint(2, 9))}
        offered.append(
            _tool(f"tool_{number}", {"properties": properties, "required": ["option_0"]})
        )
        offered[-1]["function"]["description"] = words["description"] * 5
    template = PINNED_MODELS / "templates/Qwen3-Coder.jinja"
    options = "--chat-template-file", template, "-c", 131072
    with bench.mount("tiny-recurrent", *options, http=True) as m:

        def asking(**more):
            body = {"messages": [turn("user", "Go on.")], "tools": offered, "max_tokens": 1}
            body = json.dumps(body | {"temperature": 0} | more)

            def run():
                seconds = timed(
                    lambda: bench.http.post(
                        f"{m.url}/v1/chat/completions", content=body
                    ).raise_for_status()
                )
                m.settle()
                return 1000 * seconds

            run()
            return run

        ways = asking(), asking(grammar="root ::= ."), asking(tools=None)
        ours, rendered, none = bench.medians(*ways, repeats=7 * bench.repeats)
    name = "A repeated request with 60 tools"
    yield Row(name, ours, rendered, "ms", "rendered, but not set up", "limit", 20)
    yield Row(name, ours, none, "ms", "no tools", "limit", 20)
