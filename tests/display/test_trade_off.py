"""The table and the plot of quality against size and latency."""

import math
from xml.etree import ElementTree

import pytest
from display_support import MARKUP, quality

import prunus
from prunus.display import text, trade_off


def point(share, **figures):
    sizes = {"params": 1e6 * share, "macs": 2e9 * share, "bytes": 4e6 * share}
    return {**sizes, "seconds": None, "score": None, "quality": None, **figures}


POINTS = [
    point(1, seconds=0.02, score=91.0),
    point(0.75, seconds=0.018, score=90.0, quality=quality(before=30, after=40)),
    point(0.25, seconds=0.01, score=51.0, quality=quality(before=30, after=70, ruined=True)),
]


def panels(points, title="Model"):
    return ElementTree.fromstring(trade_off.plot(points, title)).findall("{*}g")


def places(panel, coordinate):
    return {
        dot[0].text.split(":")[0]: float(dot.get(coordinate)) for dot in panel.findall("{*}circle")
    }


def labels(element):
    return [label.text for label in element.findall("{*}text")]


def test_the_table_gives_each_point_as_a_share_of_the_dense_model():
    printed = text.as_text(text.renderable(trade_off.table(POINTS)))
    assert [" ".join(line.split()) for line in printed.strip().splitlines()] == [
        "Point Parameters MACs Bytes Latency Score Perplexity",
        "dense 1M 2G 4MB 20 ms 91 30.0",
        "1 750k (75%) 1.5G (75%) 3MB (75%) 18 ms (90%) 90 40.0",
        "2 250k (25%) 500M (25%) 1MB (25%) 10 ms (50%) 51 70.0 ruined",
        "Perplexity is measured on 8 held-out samples.",
    ]


def test_what_was_not_measured_gets_no_column():
    (table,) = trade_off.table([point(1, score=0.0), point(0.5)])
    assert table.titles == ["Point", "Parameters", "MACs", "Bytes", "Score", ""]
    assert [row[-2] for row in table.rows] == ["0", ""]


def test_points_lie_where_their_figures_say():
    score_by_size, score_by_time, perplexity_by_size, _ = panels(POINTS)

    def way_to_the_last(panel, coordinate):
        found = places(panel, coordinate)
        return (found["1"] - found["dense"]) / (found["2"] - found["dense"])

    assert way_to_the_last(score_by_size, "cx") == pytest.approx(1 / 3, abs=0.01)
    assert way_to_the_last(score_by_time, "cx") == pytest.approx(1 / 5, abs=0.01)
    assert way_to_the_last(perplexity_by_size, "cy") == pytest.approx(1 / 4, abs=0.01)
    (tick,) = (label for label in score_by_size.findall("{*}text") if label.text == "3MB")
    assert float(tick.get("x")) == places(score_by_size, "cx")["1"]
    assert places(score_by_size, "cy")["dense"] < places(score_by_size, "cy")["2"]
    assert "Perplexity, lower is better" in labels(perplexity_by_size)
    assert [dot.get("fill") == "white" for dot in score_by_size.findall("{*}circle")] == [0, 0, 1]


def test_macs_stand_in_where_nothing_was_timed():
    by_size, by_work = panels([point(1, score=1.0), point(0.5, score=0.5)])
    assert "Bytes" in labels(by_size)
    assert "MACs" in labels(by_work)


@pytest.mark.parametrize(
    "scores",
    [[5.0], [0.0, 0.0], [-3.0, -3.0], [-2.0, 7.0], [30.0, 1e30], [1.0, math.inf, math.nan, None]],
)
def test_any_finite_score_lies_inside_its_panel(scores):
    panel, _ = panels([point(1 / (1 + n), score=score) for n, score in enumerate(scores)])
    heights = places(panel, "cy").values()
    assert len(heights) == sum(score is not None and math.isfinite(score) for score in scores)
    assert all(trade_off.TOP <= height <= trade_off.BOTTOM for height in heights)


def test_one_ruined_point_does_not_flatten_the_others():
    points = [point(1), *(point(0.5, quality=quality(after=after)) for after in (60, 9000))]
    panel, _ = panels(points)
    assert places(panel, "cy")["dense"] - places(panel, "cy")["1"] > 15
    assert "Perplexity, lower is better (log)" in labels(panel)


def test_the_title_stays_text():
    svg = ElementTree.fromstring(trade_off.plot(POINTS, MARKUP + "\0"))
    assert labels(svg)[0] == MARKUP


def test_a_plot_needs_some_quality():
    with pytest.raises(prunus.PrunusError, match="Pass data or a score"):
        trade_off.plot([point(1), point(0.5)], "Model")
