// What the panel says about one group or block. `link` makes a button that leads to another.
function details(item, link) {
  const parts = item.type === "group" ? groupDetails(item, link) : blockDetails(item, link);
  return element("div", item.kind, element("h3", "", breakable(item.name)), parts);
}

const titled = (title, ...content) => [element("h4", "", title), content];

function groupDetails(group, link) {
  const facts = terms([
    ["Kind", kindOf(group)],
    ["Units", widthOf(group)],
    ["Parameters", costOf(group, "params")],
    ["MACs", costOf(group, "macs")],
    ["Block", group.block && link(group.block)],
    ["State", stateOf(group)],
    ["Remarks", group.remarks],
    ["Tied to", group.tied_to.join(", ")],
    ["Left alone", leftAlone.get(group.name)],
  ]);
  const plot = group.curve && group.kept ? titled(beforeTheCut(group.curve.measure), curve(group.curve), caption(group)) : [];
  const members = group.members.map((member) => row("", [breakable(member.tensor), `${member.dim}`, shapeOf(member)]));
  return [element("dl", "", facts), plot, titled("Members", table(["Tensor", "Dim", "Shape"], members))];
}

function shapeOf({ tensor, shape, after }) {
  if (isInDroppedModule(tensor)) return "dropped";
  const sizes = shape.map((size, dim) => {
    const text = change(size, after[dim]);
    return shape.length > 1 && size !== after[dim] ? `(${text})` : text;
  });
  return sizes.join(" × ");
}

function caption(group) {
  const { kept, lengths } = group.curve;
  const sentences = ["Units from the largest to the smallest."];
  if (kept.length) {
    const lastKept = kept.findLastIndex((share) => share > 0);
    const isOrdered = kept.slice(0, lastKept).every((share) => share === 1);
    sentences.push(isOrdered ? "Red ones were removed." : "Red ones were removed, not by this order alone.");
    const drawnAsKept = sum([...kept.keys()], (run) => Math.round(kept[run] * lengths[run]));
    if (drawnAsKept > group.kept) sentences.push(`Another ${drawnAsKept - group.kept} went with the units of other groups.`);
  }
  return faint(sentences.join(" "));
}

function blockDetails(block, link) {
  const facts = terms([
    ["Kind", block !== outside && kindOf(block)],
    ["Layer", block.layer],
    ["Parameters", beforeTheCut(quantity(block.params))],
    ["MACs", beforeTheCut(quantity(block.macs))],
    ["State", stateOf(block)],
    ["Why", block.reason || leftAlone.get(block.name) || leftAlone.get(block.layer)],
    ["Harm if dropped", harmOf(block)],
  ]);
  const parts = [element("dl", "", facts)];
  if (block.groups.length) parts.push(titled("Groups", list(block.groups.map(link))));
  if (block.modules.length) parts.push(titled("Modules", list(block.modules)));
  return parts;
}
