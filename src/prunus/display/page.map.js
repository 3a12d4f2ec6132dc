// The map: a tile for each block, and inside it one for each of its groups.
const LETTER_WIDTH = 7; // in pixels, at most
const BLOCK_SHAPE = 1.7; // width over height
const GROUP_SHAPE = 0.6;

// A strip treemap: entries stay in execution order, in rows that keep them near the given shape.
function layOut(entries, weigh, box, shape) {
  const even = 1 / entries.length;
  const clickable = Math.min(even, 100 / (box.w * box.h));
  const least = (sum(entries, weigh) || 1) * Math.max(even / 12, clickable);
  const weightOf = (entry) => Math.max(weigh(entry), least);
  const pixelsPerWeight = (box.w * box.h) / sum(entries, weightOf);
  const areaOf = (entry) => weightOf(entry) * pixelsPerWeight;
  const heightOf = (strip) => sum(strip, areaOf) / box.w;
  const misfit = (strip) => {
    const idealArea = shape * heightOf(strip) ** 2;
    return sum(strip, (entry) => Math.abs(Math.log(areaOf(entry) / idealArea))) / strip.length;
  };

  const strips = [];
  for (const entry of entries) {
    const last = strips.at(-1);
    if (last && misfit([...last, entry]) <= misfit(last) + 0.05) last.push(entry);
    else strips.push([entry]);
  }
  if (strips.length > 1 && misfit(strips.at(-1)) > 1.2) {
    const sliver = strips.pop();
    strips.at(-1).push(...sliver);
  }

  const placed = [];
  let y = box.y;
  for (const strip of strips) {
    const h = heightOf(strip);
    let x = box.x;
    for (const entry of strip) {
      const w = areaOf(entry) / h;
      placed.push([entry, { x, y, w, h }]);
      x += w;
    }
    y += h;
  }
  return placed;
}

function tile(className, box, gap, label, tooltip) {
  const width = Math.max(box.w - gap, 1);
  const height = Math.max(box.h - gap, 1);
  const node = width > 30 && height > 14 ? element("div", className, label) : element("div", `${className} tiny`);
  Object.assign(node.style, { left: `${box.x}px`, top: `${box.y}px`, width: `${width}px`, height: `${height}px` });
  node.title = tooltip;
  return node;
}

const fits = (text, box) => LETTER_WIDTH * text.length + 4 < box.w;
const fromFirstNumber = (name) => name.match(/(?:^|\.)(\d+(?:[.:].*)?)$/)?.[1] ?? name;

function blockTile(block, box, gap) {
  const label = fits(block.name, box) ? block.name : fromFirstNumber(block.name);
  const cost = beforeTheCut(`${quantity(block.params)} parameters, ${quantity(block.macs)} MACs`);
  const node = tile(`block ${block.kind}`, box, gap, label, `${block.name}\n${cost}`);
  node.classList.toggle("dropped", Boolean(block.dropped));
  return node;
}

function groupTile(group, box) {
  const labels = [`${group.name}: ${widthOf(group)}`, widthOf(group), `${group.kept}`];
  const label = labels.find((text) => fits(text, box)) ?? "";
  const tooltip = `${group.name}\n${kindOf(group)}: ${widthOf(group)}`;
  return filled(tile(`unit ${(group.block ?? group).kind}`, box, 1, label, tooltip), group);
}

// Each block or group, with its tile. `area` is "macs" or "params".
function mapTiles(width, height, area) {
  const weigh = (item) => item[area];
  const whole = { x: 0, y: 0, w: width, h: height };
  const tiles = new Map();
  for (const [block, box] of layOut([...data.blocks, outside], weigh, whole, BLOCK_SHAPE)) {
    const gap = Math.min(3, box.w / 8, box.h / 8);
    tiles.set(block, blockTile(block, box, gap));
    if (block.dropped) continue;
    const hasLabel = box.h > 32 && box.w > 33;
    const top = hasLabel ? 16 : gap / 2;
    const inner = { x: box.x + gap / 2, y: box.y + top, w: box.w - 2 * gap + 1, h: box.h - top - 1.5 * gap + 1 };
    for (const [group, place] of layOut(block.groups, weigh, inner, GROUP_SHAPE)) {
      tiles.set(group, groupTile(group, place));
    }
  }
  return tiles;
}
