// The page itself. What it shows is a view, which the address holds, so that Back and links work.
const NAMES_ON_A_CARD = 3;
const PIXELS_PER_TILE = 170; // the map of a deep model grows, so that its tiles can be clicked
const DEFAULT_AREA = data.macs ? "macs" : "params";

let view = {}; // the open `item` if any, the `filter` and the map's `area`
let found = new Set(); // the groups and blocks that pass the filter
let lastFocus = null; // where the focus returns to when the panel closes
let isTyping = false; // the letters of one search make one step in the history
const itemOfNode = new WeakMap(); // for tiles and rows

function viewInAddress() {
  const query = new URLSearchParams(location.hash.slice(1));
  return {
    item: items.find((item) => query.get(item.type) === item.name),
    filter: query.get("filter") ?? "",
    area: ["macs", "params"].includes(query.get("area")) ? query.get("area") : DEFAULT_AREA,
  };
}

function addressOf({ item, filter, area }) {
  const query = new URLSearchParams();
  if (item) query.set(item.type, item.name);
  if (filter) query.set("filter", filter);
  if (area !== DEFAULT_AREA) query.set("area", area);
  return `${location.href.split("#")[0]}#${query}`;
}

// A jump within the page is a step of its own even if the view stays, so that Back scrolls back.
function go(changes, { typed = false, jump = false } = {}) {
  const last = addressOf(view);
  show({ ...view, ...changes });
  const next = addressOf(view);
  if (next === last && !jump) return;
  if (typed && isTyping) history.replaceState(null, "", next);
  else history.pushState(null, "", next);
  isTyping = typed;
}

function show(next) {
  const last = view;
  view = next;
  if (view.filter !== last.filter) drawLists();
  if (view.item !== last.item || !byId("detail").hasChildNodes()) drawPanel();
  if (view.area !== last.area) drawMap(); // last, since a scroll bar takes some of its width
  for (const node of document.querySelectorAll("#map div, .item")) highlight(node);
  byId("filter").value = view.filter;
  byId("area").value = view.area;
}

function openPanel(item) {
  if (!byId("panel").contains(document.activeElement)) lastFocus = document.activeElement;
  go({ item });
  focusPanel();
}

function focusPanel() {
  byId("panel").focus({ preventScroll: true });
  byId("detail").querySelector("h3").scrollIntoView({ block: "nearest" });
}

function followAddress() {
  const last = view.item;
  isTyping = false;
  show(viewInAddress());
  if (view.item && view.item !== last) focusPanel();
}

function closePanel() {
  go({ item: undefined });
  lastFocus?.focus({ preventScroll: true });
}

// Until something is opened, a wide window shows the group that saved most.
function defaultItem() {
  const saved = (group) => group.macs - group.macs_after;
  const bySaving = narrowed.toSorted((a, b) => saved(b) - saved(a));
  const droppedBlocks = data.blocks.filter((block) => block.dropped);
  return [...bySaving, ...droppedBlocks, ...data.groups, ...data.blocks][0];
}
const firstShown = defaultItem();

function drawPanel() {
  const item = view.item ?? firstShown;
  const link = (other) => button(other.name, () => openPanel(other));
  const nothing = isQuantized ? "No widths or blocks were changed." : "There is nothing to prune. The reasons are under Frozen widths.";
  byId("detail").replaceChildren(item ? details(item, link) : faint(nothing));
  byId("panel").classList.toggle("open", Boolean(view.item));
  byId("panel").scrollTop = 0;
}

function standFor(item, node) {
  itemOfNode.set(node, item);
  node.onclick = () => openPanel(item);
  highlight(node);
  return node;
}

function highlight(node) {
  const item = itemOfNode.get(node);
  node.classList.toggle("chosen", item === (view.item ?? firstShown));
  node.classList.toggle("filtered-out", !found.has(item));
}

let drawnWidth;

function drawMap() {
  const map = byId("map");
  drawnWidth = map.clientWidth;
  map.style.minHeight = `${Math.min((PIXELS_PER_TILE * items.length) / map.clientWidth, 600)}px`;
  const tiles = [...mapTiles(map.clientWidth, map.clientHeight, view.area)];
  map.replaceChildren(element("span", "", tiles.map(([item, node]) => standFor(item, node))));
}

function drawLists() {
  const shownGroups = matching(data.groups, view.filter);
  const shownBlocks = matching(data.blocks, view.filter);
  const matches = matcher(view.filter);
  const shownWeights = data.quantized.rows.filter((cells) => matches(cells.join(" ")));
  found = new Set([...shownGroups, ...shownBlocks, ...matching([outside], view.filter)]);
  drawGroups(shownGroups);
  drawBlocks(shownBlocks);
  drawQuantized(shownWeights);
  drawFrozen();
  const counts = [
    `${shownGroups.length} of ${count(data.groups.length, "group")}`,
    `${shownBlocks.length} of ${count(data.blocks.length, "block")}`,
  ];
  if (isQuantized) counts.unshift(`${shownWeights.length} of ${count(data.quantized.rows.length, "weight")}`);
  byId("matches").textContent = view.filter ? counts.join(", ") : "";
}

function drawTable(id, titles, entries, makeRow) {
  if (entries.length) fillTable(byId(id), titles, entries, makeRow);
  else byId(id).replaceChildren(faint(view.filter ? "Nothing matches the filter." : `This model has no ${id}.`));
}

function itemRow(item, cells) {
  const name = element("button", "", breakable(item.name));
  const kind = element("span", "kind", kindOf(item));
  return standFor(item, row(`item ${item.kind}`, [name, kind, ...cells]));
}

function drawGroups(shown) {
  const titles = ["Name", "Kind", "Units", "Parameters", "MACs", "Importance"];
  drawTable("groups", titles, shown, (group) => itemRow(group, [
    [filled(element("span", "meter"), group), widthOf(group)],
    costOf(group, "params"),
    costOf(group, "macs"),
    group.curve && group.kept ? curve(group.curve) : "",
  ]));
}

function drawBlocks(shown) {
  const titles = ["Name", "Kind", beforeTheCut("Parameters"), beforeTheCut("MACs"), "State", harm.size ? "Harm" : ""];
  drawTable("blocks", titles, shown, (block) => itemRow(block, [
    quantity(block.params),
    quantity(block.macs),
    stateOf(block),
    harmOf(block) ?? "",
  ]));
}

// Repeated layers are folded, until a filter asks for some of them.
function drawQuantized(shown) {
  const { titles, folded } = data.quantized;
  drawTable("quantized", titles, view.filter ? shown : folded, ([name, ...cells]) => row("", [breakable(name), ...cells]));
  byId("quantized").parentElement.hidden = !isQuantized;
}

const firstOf = (names) => (names.length > 1 ? `${names[0]} and ${names.length - 1} more` : names[0]);

function drawFrozen() {
  const matches = matcher(view.filter);
  const reasons = [];
  for (const [why, all] of data.frozen) {
    const tensors = all.filter((tensor) => matches(`${tensor} frozen`));
    if (!tensors.length) continue;
    const summary = element("summary", "", why, element("span", "faint", ` · ${firstOf(tensors)}`));
    reasons.push(element("details", "", summary, list(tensors)));
  }
  const nothing = data.frozen.length ? "Nothing matches the filter." : "Nothing is frozen.";
  byId("frozen").replaceChildren(element("div", "", reasons.length ? reasons : faint(nothing)));
}

function drawHeader() {
  const totals = data.report?.totals ?? [["Parameters", quantity(data.params)], ["MACs", quantity(data.macs)]];
  const counts = [];
  if (narrowed.length) counts.push(["Groups narrowed", `${narrowed.length} of ${groups.size}`]);
  if (!data.report) counts.push(["Groups", `${groups.size}`], ["Blocks", `${data.blocks.length}`]);
  byId("totals").append(...terms([...totals, ...counts]).map((pair) => element("div", "", pair)));
}

function drawNotes() {
  const notes = [...data.notes];
  if (data.report?.dropped_layers.length) notes.push("Layers go by their numbers before the cut.");
  if (dropped.size && !data.blocks.length) notes.push("Groups are shown as they were before the blocks were dropped.");
  byId("notes").append(...notes.map((note) => element("p", "", note)));
}

function drawLegend() {
  const keys = new Map(data.blocks.map((block) => [block.kind, kindOf(block)]));
  if (narrowed.length) keys.set("pale", "units removed");
  if (dropped.size) keys.set("dropped", "dropped");
  for (const [className, text] of keys) byId("legend").append(element("span", "", element("i", className), text));
  for (const option of byId("area").options) option.text = beforeTheCut(option.text);
}

function card(name, title, headline, text) {
  return element("div", `card ${name}`, element("h2", "", title), element("strong", "", headline), faint(text));
}

function jumpTo(id, text, filter = "") {
  return button(text, () => {
    go({ filter, item: undefined }, { jump: true });
    byId(id).parentElement.scrollIntoView();
  });
}

function qualityCard(quality) {
  if (!quality) return card("quality", "Quality", "Not measured", "No data was given to measure it on.");
  if (quality.ruined) return card("quality ruined", "Quality: the model is ruined", quality.change, quality.basis);
  return card("quality", "Quality", quality.change, quality.basis);
}

function droppedCard(names) {
  if (!dropped.size) return card("depth", "Dropped blocks", "None", "");
  // A plan from JSON knows the blocks that it drops, and no others.
  const headline = data.blocks.length ? jumpTo("blocks", `${dropped.size} of ${data.blocks.length}`, "dropped") : `${dropped.size}`;
  const shown = names.slice(0, NAMES_ON_A_CARD);
  if (names.length > shown.length) shown.push("and more");
  return card("depth", "Dropped blocks", headline, shown.join(", "));
}

function frozenCard() {
  if (!data.frozen.length) return card("frozen", "Frozen widths", "None", "");
  const dimensions = new Set(data.frozen.flatMap(([, tensors]) => tensors));
  const headline = `${count(dimensions.size, "dimension")}, for ${count(data.frozen.length, "reason")}`;
  const [why, tensors] = data.frozen[0];
  return card("frozen", "Frozen widths", jumpTo("frozen", headline), `${firstOf(tensors)}: ${why}`);
}

function quantizedCard(rows) {
  const kept = rows.filter(([, , , reason]) => reason).length;
  const headline = jumpTo("quantized", `${rows.length - kept} of ${rows.length}`);
  return card("precision", "Quantised weights", headline, kept ? `${kept} kept in higher precision` : "");
}

function drawCards() {
  const isAboutPruning = wasCut || !isQuantized;
  const cards = byId("cards");
  if (data.report) cards.append(qualityCard(data.report.quality));
  if (isQuantized) cards.append(quantizedCard(data.quantized.rows));
  if (data.report && isAboutPruning) cards.append(droppedCard(data.report.dropped_names));
  if (isAboutPruning) cards.append(frozenCard());
}

drawHeader();
drawCards();
drawNotes();
drawLegend();
followAddress();

byId("filter").oninput = (event) => go({ filter: event.target.value }, { typed: true });
byId("filter").onkeydown = (event) => {
  const [first] = found;
  if (event.key === "Enter" && view.filter && first) openPanel(first);
};
byId("area").onchange = (event) => go({ area: event.target.value });
byId("close").onclick = closePanel;
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && view.item) closePanel();
});
addEventListener("popstate", followAddress);
// A frame may get its size only after the script has run, and then no resize event comes.
new ResizeObserver(() => byId("map").clientWidth === drawnWidth || drawMap()).observe(byId("map"));
addEventListener("resize", drawMap);
