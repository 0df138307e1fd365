"""Tries every chat template in llama.cpp's source, and prints which tool-call family each has.

Run scripts/build-peers first, which fetches that source.
"""

import re
from collections import defaultdict

from harness import BUILD
from kvfs.chat.messages import Conversation, Message
from kvfs.chat.template import Template
from kvfs.errors import BadInput

ROLES = "user", "assistant", "user"
CHAT = Conversation(messages=[Message(role=role, content=f"Text {role}") for role in ROLES])


def verdict(path):
    template = Template(
        path.read_text(), re.compile("(?!)"), {"bos_token": "<s>", "eos_token": "</s>"}
    )
    try:
        (text,) = template.render(CHAT, 0)
    except BadInput as error:
        return f"Refuses plain chat ({error})"
    if "Text user" not in text:
        return "Drops the messages"
    return template.family.name if template.family else "Chat only"


def main():
    groups = defaultdict(list)
    for path in sorted((BUILD / "source/vendor/llama.cpp/models/templates").glob("*.jinja")):
        groups[verdict(path)].append(path.stem)
    for group, names in sorted(groups.items()):
        print(f"| {group} | {len(names)} | {', '.join(names)} |")


if __name__ == "__main__":
    main()
