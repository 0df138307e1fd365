"""Prints the shape of tool calls that is learnt from each chat template in llama.cpp's source.

Run scripts/fetch-source first.
"""

from collections import defaultdict

from harness import PINNED_MODELS
from kvfs.chat.template import Specials, Template


def main():
    groups = defaultdict(list)
    for path in sorted(PINNED_MODELS.glob("templates/*.jinja")):
        ends = {"bos_token": "<s>", "eos_token": "</s>"}
        calls = Template(path.read_text(), Specials(), ends).format.calls
        groups[calls.shape if calls else "none"].append(path.stem)
    for group, names in sorted(groups.items()):
        print(f"| {group} | {len(names)} | {', '.join(names)} |")


if __name__ == "__main__":
    main()
