"""What a notebook shows of models and results."""

import html
import json
import re
from pathlib import Path

import lmloom_analysis
from support import tiny, train


def rows(result):
    cells = (re.findall("<t[hd].*?>(.*?)</t", row) for row in result._repr_html_().split("<tr>"))
    return [[*map(html.unescape, row)] for row in cells if row]


def test_a_model_shows_its_parts_and_its_best_metrics():
    model = train(tiny(regularizer=[{"type": "dropout", "rate": 0.25}]))
    shown = dict(rows(model))
    assert shown["encoder"] == "transformer (width 16, layers 2, heads 2)"
    assert shown["regularizer"] == "dropout (rate 0.25)"
    assert shown["training"] == "6 steps, 384 tokens"
    assert shown["validation loss"] == f"{model.evaluate()['loss']:.4f}"


def test_runs_and_their_ranking_are_tables_in_which_a_name_stays_text():
    train(tiny(), Path("runs/a&b"))
    listed, ranked = lmloom_analysis.list_runs("runs"), lmloom_analysis.compare("runs/a&b")
    for result in (listed, ranked):
        assert rows(result)[1][0] == str(Path("runs/a&b"))
        assert "a&b" not in result._repr_html_()
    assert json.loads(json.dumps(listed)) == listed
    assert rows(listed)[1][1:3] == ["finished", "6 of 6"]
