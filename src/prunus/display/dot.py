"""The blocks in execution order, boxed by layer and each with its groups, for Graphviz."""

from __future__ import annotations

import itertools
from typing import Any

from prunus.display.rows import quantity

_FILLS = {"attention": "#d6e4fb", "feed_forward": "#d3efe2", "convolution": "#fbe5c8"}


def to_dot(data: dict[str, Any]) -> str:
    groups = {group["name"]: group for group in data["groups"]}
    dropped = set(data["dropped"])
    lines = [
        "digraph model {",
        f"  graph [label={_quoted(data['title'])}, labelloc=t, fontname=Helvetica];",
        '  node [shape=box, style="rounded,filled", fillcolor="#eeeeee", fontname=Helvetica];',
    ]
    for layer, run in itertools.groupby(enumerate(data["blocks"]), lambda pair: pair[1]["layer"]):
        numbered = list(run)
        nodes = [_block(n, block, groups, block["name"] in dropped) for n, block in numbered]
        if layer:
            head = f"  subgraph cluster_{numbered[0][0]} {{ label={_quoted(layer)}; color=gray;"
            nodes = [head, *(f"  {node}" for node in nodes), "  }"]
        lines += nodes
    lines += [f"  block{n} -> block{n + 1};" for n in range(len(data["blocks"]) - 1)]

    inside = {name for block in data["blocks"] for name in block["groups"]}
    shared = {name: n for n, name in enumerate(groups) if name not in inside}
    blocks_of = {m: n for n, block in enumerate(data["blocks"]) for m in block["modules"]}
    for name, number in shared.items():
        lines.append(f"  group{number} [shape=ellipse, label={_quoted(_group(groups[name]))}];")
        tensors = (tensor.split(".") for tensor, _, _ in groups[name]["members"])
        owners = (".".join(parts[:length]) for parts in tensors for length in range(len(parts)))
        touched = sorted({blocks_of[owner] for owner in owners if owner in blocks_of})
        # A stream runs through every block between these two.
        for block in dict.fromkeys(touched[:1] + touched[-1:]):
            lines.append(f"  group{number} -> block{block} [style=dotted, arrowhead=none];")
    return "\n".join([*lines, "}", ""])


def _block(number: int, block: dict[str, Any], groups: dict[str, Any], dropped: bool) -> str:
    cost = f"{quantity(block['params'])} parameters, {quantity(block['macs'])} MACs"
    inner = ["dropped"] if dropped else [_group(groups[name]) for name in block["groups"]]
    label = _quoted(block["name"], f"{block['kind']}, {cost}", *inner)
    fill = _FILLS.get(block["kind"], "#e6dff5")
    look = 'style="rounded,dashed", fontcolor=gray' if dropped else f'fillcolor="{fill}"'
    return f"  block{number} [label={label}, {look}];"


def _group(group: dict[str, Any]) -> str:
    after = f" -> {group['kept']}" * (group["kept"] < group["size"])
    return f"{group['name']} ({group['kind']}): {group['size']}{after}"


def _quoted(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": " ", "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'
