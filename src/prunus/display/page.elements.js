// Small parts from which the page is built.
const byId = (id) => document.getElementById(id);

// Strings become text nodes, so no name is ever parsed as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children.flat(Infinity)) node.append(child);
  return node;
}

const faint = (text) => element("p", "faint", text);
const list = (entries) => element("ul", "", entries.map((entry) => element("li", "", entry)));
const row = (className, cells) => element("tr", className, cells.map((cell) => element("td", "", cell)));

function table(titles, rows) {
  const head = element("tr", "", titles.map((title) => element("th", "", title)));
  return element("table", "", element("thead", "", head), element("tbody", "", rows));
}

// Pairs without a value are left out.
function terms(pairs) {
  const given = pairs.filter(([, value]) => value);
  return given.map(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
}

// A long name wraps at its dots.
const breakable = (name) => name.split(/(?<=\.)/).map((part) => [part, element("wbr")]);

function button(text, action) {
  const node = element("button", "link", text);
  node.onclick = action;
  return node;
}

function filled(node, group) {
  node.style.setProperty("--kept", `${(100 * group.kept) / group.size}%`);
  return node;
}

// A bar for each run of units, as wide as the run is long. The part that was removed is red.
function curve({ values, kept, lengths }) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const bottom = 1 - Math.min(0, ...values);
  const bar = (left, right, value) => (right > left ? `M${left} ${bottom}V${1 - value}H${right}V${bottom}Z` : "");
  const outlines = { kept: "", cut: "" };
  let left = 0;
  lengths.forEach((length, run) => {
    const border = left + Math.round(length * (kept[run] ?? 1));
    outlines.kept += bar(left, border, values[run]);
    outlines.cut += bar(border, left + length, values[run]);
    left += length;
  });

  const svg = make("svg");
  svg.setAttribute("viewBox", `0 0 ${left} ${bottom}`);
  svg.setAttribute("preserveAspectRatio", "none");
  for (const [part, outline] of Object.entries(outlines)) {
    const path = svg.appendChild(make("path"));
    path.setAttribute("class", part);
    path.setAttribute("d", outline);
  }
  return svg;
}

// Rows are made as they scroll into view, since thousands take a browser seconds to lay out.
function fillTable(box, titles, entries, makeRow) {
  box.replaceChildren(table(titles, []));
  const body = box.querySelector("tbody");
  const extend = () => body.append(...entries.slice(body.rows.length, body.rows.length + 60).map(makeRow));
  extend();
  box.scrollTop = 0;
  box.onscroll = () => {
    if (box.scrollTop + 2 * box.clientHeight > box.scrollHeight) extend();
  };
}
