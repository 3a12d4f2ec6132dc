"""The page, as headless Chromium draws it and answers clicks."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from display_support import MARKUP, Stack, X
from torch import nn

import prunus

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom""".split()  # noqa: SIM905
# The page allows no script but its own, so the test works on it from a frame around it.
DRIVER = """<!doctype html><meta charset="utf-8"><pre id="result"></pre><script>
function drive(frame) {
  const page = frame.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  const texts = (query) => all(query).map((node) => node.textContent);
  const found = {};
  try { STEPS } catch (error) { found.error = String(error); }
  document.getElementById("result").textContent = JSON.stringify(found);
}
</script><iframe src="page.html" width="1280" height="900" onload="drive(this)"></iframe>"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture
def browse(tmp_path):
    def browse(shown, steps, **options):
        shown.export(tmp_path / "page.html", **options)
        (tmp_path / "driver.html").write_text(DRIVER.replace("STEPS", steps), encoding="utf-8")
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        command = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}"]
        command += ["--no-sandbox"] * as_root + [(tmp_path / "driver.html").as_uri()]
        dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
        found = json.loads(html.unescape(re.search(r'id="result">(.*?)</pre>', dom, re.S)[1]))
        assert "error" not in found
        return found

    return browse


def test_a_click_leads_from_a_group_to_its_members_and_names_stay_text(browse, tmp_path):
    report = prunus.prune(Stack(3, MARKUP), X, ratio=0.25, round_to=1)
    steps = """
      all("#map .unit")[1].click();
      found.name = texts("#detail h3");
      found.members = texts("#detail td:first-child");
      found.facts = texts("#detail dd");
      found.removed = all("#detail svg .cut")[0].getBBox().width;
      all("#detail dd button")[0].click();
      found.block = texts("#detail h3");
      found.titles = [page.title, ...texts("h1")];
      found.images = all("img").length;
      found.frozen = texts("#frozen li");
    """
    found = browse(report, steps, title=MARKUP)
    block = f"layers.1.{MARKUP}"
    assert (found["name"], found["block"]) == ([f"{block}.0"], [block])
    assert found["members"] == [f"{block}.0.weight", f"{block}.0.bias", f"{block}.2.weight"]
    assert "16 → 12" in found["facts"]
    assert found["removed"] == 4
    assert found["titles"] == [f"{MARKUP} · prunus", MARKUP]
    assert found["images"] == 0
    assert "head.weight, dim 0" in found["frozen"]
    source = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert re.findall(r"https?://[^\s\"]+", source) == ["http://www.w3.org/2000/svg"]


def test_tiles_are_sized_by_cost_and_dropped_ones_are_marked(browse):
    model = Stack(3)
    model.layers[2].mlp = nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 8))
    steps = """
      found.areas = all("#map .block").map((tile) => tile.offsetWidth * tile.offsetHeight);
      found.dropped = all("#map .dropped").map((tile) => tile.title.split("\\n")[0]);
      found.states = texts("#blocks td:nth-child(5)");
    """
    found = browse(prunus.drop_blocks(model, X, names="layers.1"), steps)
    assert found["areas"][2] / found["areas"][0] == pytest.approx(3, rel=0.1)
    assert found["dropped"] == ["layers.1.mlp"]
    assert found["states"] == ["droppable", "dropped", "droppable"]


def test_a_thousand_groups_all_fit_and_can_be_filtered(browse):
    analysis = prunus.analyze(Stack(1000).to("meta"), X.to("meta"))
    steps = """
      const map = all("#map")[0].getBoundingClientRect();
      const tiles = all("#map .unit").map((tile) => tile.getBoundingClientRect());
      const inside = tiles.filter((t) => t.right <= map.right + 1 && t.bottom <= map.bottom + 1);
      found.visible = inside.filter((t) => t.width >= 3 && t.height >= 3).length;
      for (let step = 0; step < 2; step++) {
        all("#groups")[0].scrollTop = 1e6;
        all("#groups")[0].dispatchEvent(new Event("scroll"));
      }
      found.scrolled = all("#groups tbody tr").length;
      all("#filter")[0].value = " Layers.99";
      all("#filter")[0].dispatchEvent(new Event("input"));
      found.rows = all("#groups tbody tr").filter((row) => row.offsetHeight).length;
    """
    assert browse(analysis, steps) == {"visible": 1001, "scrolled": 180, "rows": 11}


def test_a_model_with_nothing_to_prune_still_has_a_page(browse):
    found = browse(prunus.analyze(nn.Linear(4, 2), X), 'found.text = texts("#detail, #groups");')
    assert found["text"] == [
        "This model has no groups.",
        "There is nothing to prune. The reasons are under Frozen.",
    ]
