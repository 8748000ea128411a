import html

from benchmarks import chart


def test_the_chart_has_the_pages_ratios_and_just_the_missed_ones_are_bold():
    drawn, rows = html.unescape((chart.DOCS / "ratios.svg").read_text()), list(chart.ratios())
    assert len(rows) == drawn.count("(≥") + drawn.count("(≤") > 50
    assert not [row.label for row in rows if row.label not in drawn], "run benchmarks.chart"
    assert not [row.label for row in rows if row.is_bold != (row.standing < 1)]
