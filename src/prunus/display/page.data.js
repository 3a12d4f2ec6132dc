// The groups and blocks, linked to each other, and the words for their figures.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const groups = new Map(data.groups.map((group) => [group.name, group]));
const leftAlone = new Map(data.left_alone);
const harm = new Map(data.harm);
const dropped = new Set(data.dropped);

const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);

for (const group of data.groups) group.type = "group";
for (const block of data.blocks) {
  block.type = "block";
  block.dropped = dropped.has(block.name);
  block.groups = block.groups.map((name) => groups.get(name));
  for (const group of block.groups) {
    group.block = block;
    if (block.dropped) Object.assign(group, { kept: 0, params_after: 0, macs_after: 0 });
  }
}

// The rest of the model is shown as one more block.
const outside = {
  type: "block",
  name: "Outside the blocks",
  kind: "rest",
  groups: data.groups.filter((group) => !group.block),
  modules: [],
  params: Math.max(data.params - sum(data.blocks, (block) => block.params), 0),
  macs: Math.max(data.macs - sum(data.blocks, (block) => block.macs), 0),
};
const items = [...data.groups, ...data.blocks, outside];

const droppedModules = [
  ...(data.report?.dropped_layers ?? []),
  ...data.blocks.filter((block) => block.dropped).flatMap((block) => block.modules),
];
const isInDroppedModule = (tensor) => droppedModules.some((module) => tensor.startsWith(`${module}.`));

const narrowed = data.groups.filter((group) => group.kept && group.kept < group.size);
const wasCut = narrowed.length > 0 || dropped.size > 0;
const isQuantized = data.quantized.rows.length > 0;
const beforeTheCut = (text) => (wasCut ? `${text} before the cut` : text);

function quantity(number) {
  for (const [prefix, size] of [["T", 1e12], ["G", 1e9], ["M", 1e6], ["k", 1e3]]) {
    if (number >= size * 0.9995) return Number((number / size).toPrecision(3)) + prefix;
  }
  return `${Math.round(number)}`;
}

const count = (number, noun) => (number === 1 ? `1 ${noun}` : `${number} ${noun}s`);
const change = (before, after) => (before === after ? `${before}` : `${before} → ${after}`);
const kindOf = (item) => item.kind.replace("_", " ");
const widthOf = (group) => change(group.size, group.kept);
const harmOf = (block) => harm.get(block.name) ?? harm.get(block.layer);

function costOf(group, key) {
  const before = quantity(group[key]);
  // How much of a shared group's cost left with the dropped blocks is not known.
  if (dropped.size && !group.block) return `${before} before`;
  return change(before, quantity(group[`${key}_after`]));
}

function stateOf(item) {
  if (item === outside) return "";
  if (item.dropped || item.block?.dropped) return "dropped";
  if (item.type === "group") return item.kept < item.size ? "narrowed" : "";
  return item.droppable ? "droppable" : "cannot be dropped";
}

// Every word must occur. A star parts words too, so that a name from a folded table can be pasted.
function matcher(filter) {
  const words = filter.toLowerCase().split(/[\s*]+/);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}

function contentsOf(item) {
  if (item.type === "group") return item.members.map((member) => member.tensor);
  return item === outside ? [] : [...item.modules, ...item.groups.flatMap(contentsOf)];
}

// Those that match by their own name, and then those that hold a matching tensor or module.
// Of these the smallest come first, since a residual stream holds a tensor of every layer.
function matching(candidates, filter) {
  const matches = matcher(filter);
  const byName = candidates.filter((item) => {
    const state = stateOf(item).replace("cannot be dropped", ""); // or "dropped" would find these
    return matches(`${item.name} ${item.kind} ${kindOf(item)} ${state}`);
  });
  const byContent = candidates.filter((item) => contentsOf(item).some(matches));
  byContent.sort((a, b) => contentsOf(a).length - contentsOf(b).length);
  return [...new Set([...byName, ...byContent])];
}
