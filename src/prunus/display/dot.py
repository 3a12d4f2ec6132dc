"""The blocks in execution order, boxed by layer and each with its groups, for Graphviz."""

from __future__ import annotations

import itertools
from typing import Any

from prunus.display.rows import quantity

_FILLS = {"attention": "#d6e4fb", "feed_forward": "#d3efe2", "convolution": "#fbe5c8"}
_OTHER_FILL = "#e6dff5"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": " ", "&": "&amp;"})


def to_dot(data: dict[str, Any]) -> str:
    lines = [
        "digraph model {",
        f"  graph [label={_quoted(data['title'])}, labelloc=t, fontname=Helvetica];",
        '  node [shape=box, style="rounded,filled", fillcolor="#eeeeee", fontname=Helvetica];',
        *_blocks(data),
        *_shared_groups(data),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _blocks(data: dict[str, Any]) -> list[str]:
    blocks = data["blocks"]
    groups = {group["name"]: group for group in data["groups"]}
    lines = []
    for layer, run in itertools.groupby(range(len(blocks)), lambda number: blocks[number]["layer"]):
        numbers = list(run)
        nodes = [f"  block{number} [{_block(blocks[number], groups, data)}];" for number in numbers]
        if layer:
            lines.append(f"  subgraph cluster_{numbers[0]} {{ label={_quoted(layer)}; color=gray;")
            lines += [f"  {node}" for node in nodes]
            lines.append("  }")
        else:
            lines += nodes
    edges = [f"  block{number} -> block{number + 1};" for number in range(len(blocks) - 1)]
    return lines + edges


def _block(block: dict[str, Any], groups: dict[str, Any], data: dict[str, Any]) -> str:
    cost = (
        f"{block['kind']}, {quantity(block['params'])} parameters, {quantity(block['macs'])} MACs"
    )
    if "params_after" in data:
        cost += " before"
    if block["name"] in data["dropped"]:
        label = _quoted(block["name"], cost, "dropped")
        return f'label={label}, style="rounded,dashed", fontcolor=gray'
    widths = [_group(groups[name]) for name in block["groups"]]
    fill = _FILLS.get(block["kind"], _OTHER_FILL)
    return f'label={_quoted(block["name"], cost, *widths)}, fillcolor="{fill}"'


def _shared_groups(data: dict[str, Any]) -> list[str]:
    inside_blocks = {name for block in data["blocks"] for name in block["groups"]}
    block_of_module: dict[str, int] = {}
    for number, block in enumerate(data["blocks"]):
        block_of_module |= dict.fromkeys(block["modules"], number)

    lines = []
    for number, group in enumerate(data["groups"]):
        if group["name"] in inside_blocks:
            continue
        lines.append(f"  group{number} [shape=ellipse, label={_quoted(_group(group))}];")
        modules = _enclosing_modules(group) & block_of_module.keys()
        touched = sorted(block_of_module[module] for module in modules)
        # A stream runs through every block between the first and the last.
        for end in dict.fromkeys(touched[:1] + touched[-1:]):
            lines.append(f"  group{number} -> block{end} [style=dotted, arrowhead=none];")
    return lines


def _enclosing_modules(group: dict[str, Any]) -> set[str]:
    modules: set[str] = set()
    for member in group["members"]:
        parts = member["tensor"].split(".")
        modules.update(".".join(parts[:length]) for length in range(len(parts)))
    return modules


def _group(group: dict[str, Any]) -> str:
    text = f"{group['name']} ({group['kind']}): {group['size']}"
    return f"{text} -> {group['kept']}" if group["kept"] < group["size"] else text


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in lines) + '"'
