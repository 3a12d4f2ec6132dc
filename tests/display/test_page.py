"""The page in Chromium, used with a mouse and a keyboard."""

import html
import math
import re
import shutil

import model_folders as folders
import pytest
import torch
from display_support import MARKUP, Amended, Stack, X, quality, quantization, uncut_report
from playwright.sync_api import expect, sync_playwright
from torch import nn

import prunus

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
WIDE = {"width": 1280, "height": 720}
NARROW = {"width": 375, "height": 667}

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(browser):
    errors = []
    page = browser.new_page(viewport=WIDE, offline=True)
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def show(page, tmp_path):
    def show(result, window=WIDE, **options):
        result.export(tmp_path / "page.html", **options)
        page.set_viewport_size(window)
        page.goto((tmp_path / "page.html").as_uri())

    return show


@pytest.fixture(scope="module")
def narrowed():
    return prunus.prune(Stack(3), X, ratio=0.25, round_to=1)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def facts(page):
    return dict(zip(texts(page, "#detail dt"), texts(page, "#detail dd"), strict=True))


def open_row(page, name):
    page.locator(".item").get_by_role("button", name=name, exact=True).click()


def test_a_click_leads_from_a_group_to_its_members_and_names_stay_text(page, show, tmp_path):
    show(prunus.prune(Stack(3, MARKUP), X, ratio=0.25, round_to=1), title=MARKUP)
    block = f"layers.1.{MARKUP}"
    page.locator("#map .unit").nth(1).click()
    assert texts(page, "#detail h3") == [f"{block}.0"]
    members = texts(page, "#detail td:first-child")
    assert members == [f"{block}.0.weight", f"{block}.0.bias", f"{block}.2.weight"]
    page.click("#detail dd button")
    page.reload()
    assert texts(page, "#detail h3") == [block]
    assert [page.title(), *texts(page, "h1")] == [f"{MARKUP} · prunus", MARKUP]
    assert page.locator("img").count() == 0
    assert "head.weight, dim 0" in texts(page, "#frozen li")
    source = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert re.findall(r"https?://[^\s\"]+", source) == ["http://www.w3.org/2000/svg"]


def test_tiles_are_sized_by_cost_and_dropped_ones_are_marked(page, show):
    model = Stack(3)
    model.layers[2].mlp = nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 8))
    show(prunus.drop_blocks(model, X, names="layers.1"))
    boxes = [tile.bounding_box() for tile in page.locator("#map .block").all()]
    areas = [box["width"] * box["height"] for box in boxes]
    assert areas[2] / areas[0] == pytest.approx(3, rel=0.1)
    assert texts(page, "#map .dropped") == ["layers.1.mlp"]
    assert texts(page, "#blocks td:nth-child(5)") == ["droppable", "dropped", "droppable"]


@pytest.mark.parametrize(("size", "kept"), [(16, 12), (64, 32), (72, 35), (1000, 333)])
def test_the_cut_in_a_curve_lies_at_the_share_that_stayed(page, show, size, kept):
    model = nn.Sequential(nn.Linear(4, size), nn.ReLU(), nn.Linear(size, 2))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model[0].bias.copy_(torch.randperm(size) + 1)
    show(prunus.prune(model, X, ratio=1 - kept / size, round_to=1))
    assert facts(page)["Units"] == f"{size} → {kept}"
    whole = page.locator("#detail svg").bounding_box()
    red = page.locator("#detail svg .cut").bounding_box()
    assert red["x"] - whole["x"] == pytest.approx(whole["width"] * kept / size, abs=0.2)
    assert red["width"] == pytest.approx(whole["width"] * (1 - kept / size), abs=0.2)
    expect(page.locator("#detail")).to_contain_text("Red ones were removed.")


def test_a_curve_owns_up_to_heads_that_went_with_their_key_value_head(page, show):
    model = folders.transformer("LlamaForCausalLM", num_hidden_layers=1)
    plan = prunus.analyze(model, folders.example_of(model)).plan(ratio={"kv_heads": 0.5})
    names = {group.kind: group.name for group in plan.widths.structure.groups}
    plan.keep = {names["kv_heads"]: [0], names["heads"]: [0, 1, 2, 4, 5, 6]}
    show(plan.apply(model))
    open_row(page, names["heads"])
    assert facts(page)["Units"] == "8 → 3"
    expect(page.locator("#detail")).to_contain_text("Another 3 went with the units of other groups")


def test_after_narrowing_each_figure_is_the_new_one_or_says_that_it_is_not(page, show, narrowed):
    show(narrowed)
    open_row(page, "layers.1.mlp.0")
    # A unit has 8 weights in, a bias and 8 weights out, and the example has 2 rows.
    assert (facts(page)["Parameters"], facts(page)["MACs"]) == ("272 → 204", "512 → 384")
    assert texts(page, "#groups .chosen td")[2:5] == ["16 → 12", "272 → 204", "512 → 384"]
    shapes = [text.replace("\N{MULTIPLICATION SIGN}", "x") for text in texts(page, "#detail td")]
    assert shapes[2::3] == ["(16 → 12) x 8", "16 → 12", "8 x (16 → 12)"]
    open_row(page, "stem")
    assert facts(page)["MACs"] == "1.63k → 1.25k"
    open_row(page, "layers.1.mlp")
    assert facts(page)["Parameters"] == "280 before the cut"
    assert texts(page, "#blocks th")[2:4] == ["Parameters before the cut", "MACs before the cut"]
    assert texts(page, "#area option")[0] == "MACs before the cut"
    assert page.locator("#map .block").first.get_attribute("title").endswith("before the cut")


def test_after_dropping_each_figure_is_the_new_one_or_says_that_it_is_not(page, show):
    show(prunus.drop_blocks(Stack(3), X, names="layers.1"))
    open_row(page, "layers.1.mlp.0")
    assert (facts(page)["Units"], facts(page)["Parameters"]) == ("16 → 0", "272 → 0")
    open_row(page, "stem")
    assert facts(page)["MACs"] == "1.63k before"
    gone = texts(page, "#detail tr:has-text('dropped') td:first-child")
    assert gone == [f"layers.1.mlp.{name}" for name in ("0.weight", "2.weight", "2.bias")]
    assert "Layers go by their numbers before the cut." in texts(page, "#notes p")


def test_an_analysis_speaks_of_no_cut_and_no_quality(page, show):
    show(prunus.analyze(Stack(2), X))
    assert texts(page, ".card h2") == ["Frozen widths"]
    assert "before" not in page.inner_text("body")


@pytest.mark.parametrize("window", [WIDE, NARROW], ids=["wide", "narrow"])
def test_details_open_in_sight_and_take_the_focus(page, show, narrowed, window):
    show(narrowed, window)
    for opener in (page.locator("#map .unit").nth(1), page.locator("#blocks button").last):
        opener.click()
        expect(page.locator("#detail h3")).to_be_in_viewport(ratio=1)
        expect(page.locator("#panel")).to_be_focused()
        page.click("#close")
    expect(opener).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#panel")).to_be_focused()
    page.keyboard.press("Escape")
    expect(opener).to_be_focused()
    expect(page.locator("#panel")).to_be_visible(visible=window is WIDE)
    assert page.evaluate("document.documentElement.scrollWidth") <= window["width"]


def test_back_and_forward_go_through_the_views(page, show, narrowed):
    def expect_view(name, wanted, area):
        expect(page.locator("#detail h3")).to_have_text(name)
        expect(page.locator("#filter")).to_have_value(wanted)
        expect(page.locator("#area")).to_have_value(area)
        expect(page.locator("#blocks .item")).to_have_count(1 if wanted else 3)

    show(narrowed)
    open_row(page, "layers.1.mlp.0")
    page.locator("#filter").press_sequentially("layers.2")
    open_row(page, "layers.2.mlp")
    open_row(page, "layers.2.mlp")
    page.select_option("#area", "params")
    views = [
        ("layers.0.mlp.0", "", "macs"),
        ("layers.1.mlp.0", "", "macs"),
        ("layers.1.mlp.0", "layers.2", "macs"),
        ("layers.2.mlp", "layers.2", "macs"),
        ("layers.2.mlp", "layers.2", "params"),
    ]
    for view in reversed(views[:-1]):
        page.go_back()
        expect_view(*view)
    for view in views[1:]:
        page.go_forward()
        expect_view(*view)
    page.reload()
    expect_view(*views[-1])


def test_back_closes_the_panel_and_undoes_a_jump_in_a_narrow_window(page, show, narrowed):
    show(narrowed, NARROW)
    page.click(".card.frozen button")
    expect(page.locator("#frozen")).to_be_in_viewport()
    open_row(page, "layers.2.mlp")
    page.go_back()
    expect(page.locator("#panel")).to_be_hidden()
    page.go_back()
    expect(page.locator("h1")).to_be_in_viewport()


def test_an_address_that_names_nothing_shows_the_first_view(page, show, narrowed):
    show(narrowed)
    page.goto(page.url + "#group=gone&area=%zz")
    page.reload()
    assert texts(page, "#detail h3") == ["layers.0.mlp.0"]
    expect(page.locator("#area")).to_have_value("macs")


@pytest.mark.parametrize("hidden", ["", "hidden"])
def test_the_page_works_in_a_frame_as_notebooks_make_one(page, narrowed, hidden):
    source = html.escape(narrowed.to_html())
    settings = f'sandbox="allow-scripts" width=1100 height=700 {hidden}'
    page.set_content(f'<iframe {settings} srcdoc="{source}">')
    page.locator("iframe").evaluate("frame => frame.hidden = false")
    frame = page.frame_locator("iframe")
    frame.locator("#map .unit").nth(2).click()
    expect(frame.locator("#detail h3")).to_have_text("layers.2.mlp.0")
    expect(frame.locator("#panel")).to_be_focused()


def test_a_thousand_groups_all_fit_and_one_can_be_found(page, show):
    show(prunus.analyze(Stack(1000).to("meta"), X.to("meta")))
    count_visible = """(tiles) => {
      const map = document.getElementById("map").getBoundingClientRect();
      const boxes = tiles.map((tile) => tile.getBoundingClientRect());
      const inside = boxes.filter((b) => b.right <= map.right + 1 && b.bottom <= map.bottom + 1);
      return inside.filter((b) => b.width >= 3 && b.height >= 3).length;
    }"""
    assert page.locator("#map .unit").evaluate_all(count_visible) == 1001
    page.locator("#groups .item").last.scroll_into_view_if_needed()
    expect(page.locator("#groups .item")).to_have_count(120)

    expect(page.locator("#filter")).to_be_in_viewport()
    page.fill("#filter", " Layers.99")
    assert texts(page, "#matches") == ["12 of 1001 groups, 11 of 1000 blocks"]
    page.fill("#filter", "layers.*.mlp 714")
    assert texts(page, "#blocks button") == ["layers.714.mlp"]
    page.fill("#filter", "layers.714.mlp.2")  # a layer after which no group is named
    assert texts(page, "#groups button") == ["layers.714.mlp.0", "stem"]
    assert page.locator("#map div:not(.filtered-out)").count() == 3
    page.keyboard.press("Enter")
    assert texts(page, "#detail h3") == ["layers.714.mlp.0"]
    page.fill("#filter", "no such layer")
    assert texts(page, "#groups, #blocks, #frozen") == ["Nothing matches the filter."] * 3


@pytest.mark.parametrize("window", [WIDE, NARROW], ids=["wide", "narrow"])
def test_the_first_screen_says_what_was_lost_dropped_and_frozen(page, show, window):
    report = prunus.drop_blocks(Stack(12), X, names="layers.[3457]")
    show(Amended(report, quality=quality(), notes=["A long note. " * 200]), window)
    for card, text in [
        (".quality", "perplexity 29.2 → 36.5on 8 held-out samples"),
        (".depth", "4 of 12layers.{3-5,7} (x4)"),
        (".frozen", "stem.weight, dim 1"),
    ]:
        expect(page.locator(card)).to_contain_text(text)
        expect(page.locator(card)).to_be_in_viewport(ratio=1)
    expect(page.locator(".ruined")).to_have_count(0)
    page.click(".depth button")
    assert texts(page, "#blocks button") == [f"layers.{index}.mlp" for index in (3, 4, 5, 7)]
    expect(page.locator("#blocks")).to_be_in_viewport()


def test_a_ruined_model_is_marked_even_where_its_figures_are_not_finite(page, show, narrowed):
    measured = quality(after=math.inf, ruined=True)
    show(Amended(narrowed, quality=measured, harm={"layers.0.mlp": math.nan}))
    expect(page.locator(".ruined")).to_contain_text("the model is ruinedperplexity 29.2 → inf")
    assert texts(page, "#blocks td:last-child") == ["nan", "", ""]


def test_without_data_the_page_says_that_quality_was_not_measured(page, show, narrowed):
    show(narrowed)
    expect(page.locator(".quality")).to_contain_text("Not measuredNo data was given")


@pytest.mark.parametrize("emptied", [{}, {"groups": [], "blocks": [], "frozen": []}])
def test_quantisation_shows_its_bytes_and_folds_its_layers(page, show, emptied):
    show(Amended(uncut_report(6), **quantization(6), **emptied))
    assert texts(page, "#totals div")[0] == "Bytes4MB → 1.04MB (26%)"
    assert texts(page, ".card h2") == ["Quality", "Quantised weights"]
    expect(page.locator(".precision")).to_contain_text("6 of 71 kept in higher precision")
    assert texts(page, "#quantized td") == [
        *("head.weight", "32", "float", "too sensitive"),
        *("layers.*.mlp.0.weight (x6)", "8", "static", ""),
    ]
    page.fill("#filter", "layers.4")
    assert texts(page, "#quantized td:first-child") == ["layers.4.mlp.0.weight"]


def test_a_plan_from_json_still_names_what_it_dropped(page, show):
    stored = prunus.analyze(Stack(3), X).plan_without("layers.1").to_json()
    show(prunus.Plan.from_json(stored).apply(Stack(3), X))
    expect(page.locator(".depth")).to_contain_text("layers.1")
    expect(page.locator("#notes")).to_contain_text("as they were before the blocks were dropped")


def test_a_model_with_nothing_to_prune_still_has_a_page(page, show):
    show(prunus.analyze(nn.Linear(4, 2), X))
    assert texts(page, "#groups, #detail") == [
        "This model has no groups.",
        "There is nothing to prune. The reasons are under Frozen widths.",
    ]
