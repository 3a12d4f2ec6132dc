"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const groups = new Map(data.groups.map((group) => [group.name, group]));
const leftAlone = new Map(data.left_alone);
const harm = new Map(data.harm);
const dropped = new Set(data.dropped);
const marks = new Map(); // the tiles and rows of each group or block
let chosen = null;

for (const block of data.blocks) {
  block.dropped = dropped.has(block.name);
  block.own = block.groups.map((name) => groups.get(name));
  for (const group of block.own) {
    group.block = block;
    if (block.dropped) group.kept = 0;
  }
}

// Strings become text nodes, so no name is ever parsed as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children.flat()) node.append(child);
  return node;
}

function quantity(number) {
  const [unit, size] = [["T", 1e12], ["G", 1e9], ["M", 1e6], ["k", 1e3], ["", 1]]
    .find(([, size]) => number >= size * 0.9995) ?? ["", 1];
  return Number((number / size).toPrecision(3)) + unit;
}

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const percent = (share) => `${Math.round(100 * share)}%`;
const words = (kind) => kind.replace("_", " ");
const width = (g) => (g.kept < g.size ? `${g.size} → ${g.kept}` : `${g.size}`);
const faint = (text) => element("p", "faint", text);
const harmOf = (block) => (harm.get(block.name) ?? harm.get(block.layer))?.toPrecision(2);

function terms(pairs) {
  return pairs.filter(([, value]) => value).map(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
}

function table(titles, rows) {
  const head = element("tr", "", titles.map((title) => element("th", "", title)));
  return element("table", "", element("thead", "", head), element("tbody", "", rows));
}

const row = (className, cells) => element("tr", className, cells.map((cell) => element("td", "", cell)));

// A long name wraps at its dots.
const breakable = (name) => name.split(/(?<=\.)/).flatMap((part) => [part, element("wbr")]);

function link(item) {
  const button = element("button", "", item.name);
  button.onclick = () => choose(item);
  return button;
}

function mark(node, item) {
  node.onclick = () => choose(item);
  node.classList.toggle("chosen", item === chosen);
  marks.set(item, [...(marks.get(item) ?? []).filter((each) => each.tagName !== node.tagName), node]);
  return node;
}

function filled(node, group) {
  node.style.setProperty("--kept", percent(group.kept / group.size));
  return node;
}

// Bars from the most to the least important unit. The part of each that was removed is red.
function curve({ values, kept }) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const svg = make("svg");
  const floor = Math.min(0, ...values);
  svg.setAttribute("viewBox", `0 0 ${values.length} ${1 - floor}`);
  svg.setAttribute("preserveAspectRatio", "none");
  for (const part of kept.length ? ["kept", "cut"] : ["kept"]) {
    const bars = values.map((value, x) => {
      const stays = kept[x] ?? 1;
      const [left, right] = part === "kept" ? [x, x + stays] : [x + stays, x + 1];
      return right > left ? `M${left} ${1 - floor}V${1 - value}H${right}V${1 - floor}Z` : "";
    });
    const path = svg.appendChild(make("path"));
    path.setAttribute("class", part);
    path.setAttribute("d", bars.join(""));
  }
  return svg;
}

// A strip treemap: items stay in execution order, in rows that keep them near the given shape.
function layOut(items, weigh, box, shape) {
  const total = sum(items, weigh);
  const share = Math.max(1 / items.length / 12, Math.min(1 / items.length, 100 / (box.w * box.h)));
  const least = (total || 1) * share; // so that everything can be clicked
  const sized = items.map((item) => ({ item, area: Math.max(weigh(item), least) }));
  const scale = (box.w * box.h) / sum(sized, (each) => each.area);
  const heightOf = (strip) => (sum(strip, (each) => each.area) * scale) / box.w;
  const misfit = (strip) => {
    const height = heightOf(strip);
    return sum(strip, (each) => Math.abs(Math.log((each.area * scale) / height ** 2 / shape))) / strip.length;
  };
  const strips = [];
  for (const each of sized) {
    const last = strips.at(-1);
    if (last && misfit([...last, each]) <= misfit(last) + 0.05) last.push(each);
    else strips.push([each]);
  }
  if (strips.length > 1 && misfit(strips.at(-1)) > 1.2) strips.at(-2).push(...strips.pop());
  const placed = [];
  let y = box.y;
  for (const strip of strips) {
    const h = heightOf(strip);
    let x = box.x;
    for (const { item, area } of strip) {
      placed.push([item, { x, y, w: (area * scale) / h, h }]);
      x += (area * scale) / h;
    }
    y += h;
  }
  return placed;
}

function tile(className, box, gap, label, title) {
  const [w, h] = [Math.max(box.w - gap, 1), Math.max(box.h - gap, 1)];
  const fits = w > 30 && h > 14;
  const node = element("div", fits ? className : `${className} tiny`, fits ? label : "");
  Object.assign(node.style, { left: `${box.x}px`, top: `${box.y}px`, width: `${w}px`, height: `${h}px` });
  node.title = title;
  return node;
}

const shorten = (name) => name.match(/(^|\.)((\d+)([.:].*)?)$/)?.[2] ?? name; // from the first number on

function drawMap() {
  const map = byId("map");
  const cost = (item) => item[byId("cost").value];
  const rest = { name: "Outside the blocks", kind: "rest", own: data.groups.filter((group) => !group.block) };
  for (const key of ["params", "macs"]) rest[key] = Math.max(data[key] - sum(data.blocks, (b) => b[key]), 0);
  const whole = { x: 0, y: 0, w: map.clientWidth, h: map.clientHeight };
  const tiles = [];
  for (const [block, box] of layOut([...data.blocks, rest], cost, whole, 1.7)) {
    const title = `${block.name}\n${quantity(block.params)} parameters, ${quantity(block.macs)} MACs`;
    const label = box.w > 7 * block.name.length ? block.name : shorten(block.name);
    const gap = Math.min(3, box.w / 8, box.h / 8);
    tiles.push(mark(tile(`block ${block.kind}${block.dropped ? " dropped" : ""}`, box, gap, label, title), block));
    const top = box.h > 32 && box.w > 33 ? 16 : gap / 2;
    const inner = { x: box.x + gap / 2, y: box.y + top, w: box.w - 2 * gap + 1, h: box.h - top - 1.5 * gap + 1 };
    for (const [group, place] of block.dropped ? [] : layOut(block.own, cost, inner, 0.6)) {
      const named = place.w > 7 * (group.name.length + 10) ? `${group.name}: ` : "";
      const text = [named + width(group), `${group.kept}`].find((each) => 6.5 * each.length + 6 < place.w) ?? "";
      const kind = block === rest ? group.kind : block.kind;
      const node = tile(`unit ${kind}`, place, 1, text, `${group.name}\n${words(group.kind)}: ${width(group)}`);
      tiles.push(mark(filled(node, group), group));
    }
  }
  map.replaceChildren(element("span", "", tiles));
}

function groupDetail(group) {
  const members = group.members.map(([tensor, dim, shape]) => row("", [breakable(tensor), `${dim}`, shape.join(" × ")]));
  const facts = [
    ["Kind", words(group.kind)],
    ["Units", width(group)],
    ["Parameters", quantity(group.params)],
    ["MACs", quantity(group.macs)],
    ["Block", group.block && link(group.block)],
    ["Remarks", group.remarks],
    ["Tied to", group.tied_to.join(", ")],
    ["Left alone", leftAlone.get(group.name)],
  ];
  const kept = group.curve?.kept ?? [];
  const isOrdered = kept.every((share, index) => share <= (kept[index - 1] ?? 1));
  const removed = !kept.length ? "" : isOrdered ? " Red ones were removed." : " Red ones were removed, not by this order alone.";
  const plot = group.curve && group.kept
    ? [element("h4", "", group.curve.measure), curve(group.curve), faint(`Units from the largest to the smallest.${removed}`)]
    : [];
  return [element("dl", "", ...terms(facts)), plot, element("h4", "", "Members"), table(["Tensor", "Dim", "Shape"], members)];
}

function blockDetail(block) {
  const facts = [
    ["Kind", block.modules && words(block.kind)],
    ["Layer", block.layer],
    ["Parameters", quantity(block.params)],
    ["MACs", quantity(block.macs)],
    ["State", block.modules && state(block)],
    ["Why", block.reason || leftAlone.get(block.name) || leftAlone.get(block.layer)],
    ["Harm if dropped", harmOf(block)],
  ];
  const list = (title, items) => (items.length ? [element("h4", "", title), element("ul", "", items.map((item) => element("li", "", item)))] : []);
  return [element("dl", "", ...terms(facts)), list("Groups", block.own.map(link)), list("Modules", block.modules ?? [])];
}

const state = (block) => (block.dropped ? "dropped" : block.droppable ? "droppable" : "cannot be dropped");

function choose(item) {
  for (const node of marks.get(chosen) ?? []) node.classList.remove("chosen");
  chosen = item;
  for (const node of marks.get(item) ?? []) node.classList.add("chosen");
  const parts = item.members ? groupDetail(item) : blockDetail(item);
  byId("detail").className = item.kind;
  byId("detail").replaceChildren(element("h3", "", item.name), ...parts.flat());
}

// Rows are made as they scroll into view, since thousands take a browser seconds to lay out.
function drawTable(id, items, titles, cells) {
  const box = byId(id);
  if (!items.length) return box.append(faint(`This model has no ${id}.`));
  const body = box.appendChild(table(titles, [])).tBodies[0];
  let matching = items;
  const extend = () => {
    for (const item of matching.slice(body.rows.length, body.rows.length + 60)) {
      const first = [element("button", "", item.name), element("span", "kind", words(item.kind))];
      body.append(mark(row(item.kind, [...first, ...cells(item)]), item));
    }
  };
  extend();
  box.onscroll = () => box.scrollTop + 2 * box.clientHeight > box.scrollHeight && extend();
  byId("filter").addEventListener("input", (event) => {
    const wanted = event.target.value.trim().toLowerCase();
    matching = items.filter((item) => `${item.name} ${item.kind} ${words(item.kind)}`.toLowerCase().includes(wanted));
    body.replaceChildren();
    extend();
  });
}

function drawSummary() {
  const total = (key) => {
    const [before, after] = [data[key], data[`${key}_after`]];
    if (after === undefined) return quantity(before);
    return `${quantity(before)} → ${quantity(after)}` + (before ? ` (${percent(after / before)})` : "");
  };
  const cut = data.groups.filter((group) => group.kept && group.kept < group.size).length;
  const totals = [
    ["Parameters", total("params")],
    ["MACs", total("macs")],
    cut ? ["Groups narrowed", `${cut} of ${groups.size}`] : ["Groups", `${groups.size}`],
    dropped.size ? ["Blocks dropped", `${dropped.size} of ${data.blocks.length || dropped.size}`] : ["Blocks", `${data.blocks.length}`],
  ];
  byId("totals").append(...terms(totals).map((pair) => element("div", "", pair)));
  byId("notes").append(...data.notes.map((note) => element("p", "", note)));
  const keys = [...new Set(data.blocks.map((block) => block.kind))].map((kind) => [kind, words(kind)]);
  if (cut) keys.push(["pale", "units removed"]);
  if (dropped.size) keys.push(["dropped", "dropped"]);
  byId("legend").append(...keys.map(([kind, text]) => element("span", "", element("i", kind), text)));
}

function drawFrozen() {
  const reasons = data.frozen.map(([why, tensors]) => {
    const count = element("span", "faint", ` · ${tensors[0]}` + (tensors.length > 1 ? ` and ${tensors.length - 1} more` : ""));
    return element("details", "", element("summary", "", why, count), element("ul", "", tensors.map((name) => element("li", "", name))));
  });
  byId("frozen").append(element("div", "", reasons.length ? reasons : faint("Nothing is frozen.")));
}

drawSummary();
if (!data.macs) byId("cost").value = "params";
drawTable("groups", data.groups, ["Name", "Kind", "Units", "Parameters", "MACs", "Importance"], (group) => [
  [filled(element("span", "meter"), group), width(group)],
  quantity(group.params),
  quantity(group.macs),
  group.curve && group.kept ? curve(group.curve) : "",
]);
drawTable("blocks", data.blocks, ["Name", "Kind", "Parameters", "MACs", "State", harm.size ? "Harm" : ""], (block) => [
  quantity(block.params),
  quantity(block.macs),
  state(block),
  harmOf(block) ?? "",
]);
drawFrozen();
drawMap(); // last, since a scroll bar takes some of its width
byId("cost").onchange = drawMap;
addEventListener("resize", drawMap);

const saved = (group) => (group.kept ? group.macs * (1 - group.kept / group.size) : 0);
const first = data.groups.reduce((best, group) => (saved(group) > saved(best) ? group : best), data.groups[0]) ?? data.blocks[0];
if (first) choose(first);
else byId("detail").append(faint("There is nothing to prune. The reasons are under Frozen."));
