"""Random parts get the numbers of the plain path from every fast one, or a refusal."""

import os

import attrs
import pytest

from random_modules import blocks, lines, paths
from random_modules.hunt import FAULTS, described, examine, hunt, table
from random_modules.parts import KINDS, Recipe

QUICK = 1  # The slow test repeats these, and goes on to MANY.
MANY = int(os.environ.get("LMLOOM_MODULES", 80))


def assert_right_and_mostly_fast(outcomes, share):
    faults = [outcome for outcome in outcomes if outcome.result in FAULTS]
    if faults:
        pytest.fail(described(faults), pytrace=False)
    for path in {outcome.path for outcome in outcomes}:
        results = [outcome.result for outcome in outcomes if outcome.path == path]
        assert results.count("fast") >= int(share * len(results)), table(outcomes)


def test_a_few_random_parts():
    outcomes = [*hunt(map(Recipe.draw, range(QUICK)))]
    assert_right_and_mostly_fast(outcomes, share=0.4)


@pytest.mark.parametrize(
    ("path", "idioms"),
    [
        ("replay", (*lines.VIEWS, "Gated", "data_assigned", "updated", "top_k")),
        ("recompute", ("memo_previous", "Balanced", "WarmedUp", "OwnDropout", "dropout")),
        ("narrow", ("Gated", "Scripted", "Precise", "Clipped")),
        ("lora", ("Gated", "ReadDirectly", "Shared", "Started", "ByKeyword")),
    ],
)
def test_common_idioms_take_the_fast_path(path, idioms):
    recipe = attrs.evolve(Recipe.draw(1), kind="feed_forward", width=16, idioms=idioms)
    outcome = examine(recipe, path)
    assert outcome.result == "fast", str(outcome)


def test_a_model_whose_every_weight_is_narrow_is_held_to_the_tolerance_of_float32():
    recipe = attrs.evolve(Recipe.draw(747), kind="norm", idioms=("narrow", "reflected", "unique"))
    outcome = examine(attrs.evolve(recipe, width=512, tie=False), "narrow")
    assert outcome.result == "fast", str(outcome)


@pytest.mark.slow
def test_many_random_parts():
    outcomes = [*hunt(map(Recipe.draw, range(MANY)))]
    print(f"\n{table(outcomes)}")
    assert_right_and_mostly_fast(outcomes, share=0.4)


@pytest.mark.slow
def test_a_part_with_views_and_a_buffer_is_compiled_by_inductor():
    recipe = attrs.evolve(Recipe.draw(0), kind="encoder", idioms=("Gated", "Balanced"))
    outcome = examine(attrs.evolve(recipe, mixer="TokenShift"), "inductor")
    assert outcome.result == "fast", str(outcome)


def test_a_thousand_seeds_use_every_kind_and_idiom():
    recipes = [*map(Recipe.draw, range(1000))]
    assert {recipe.kind for recipe in recipes} == {*KINDS}
    assert {idiom for recipe in recipes for idiom in recipe.idioms} == {
        *lines.LINES,
        *blocks.BLOCKS,
    }


def test_a_fault_is_shown_with_the_source_of_its_smallest_part(monkeypatch):
    def wrong_for_views(recipe, draw):
        if "chunk" in recipe.idioms:
            raise paths.Different("off by 3")

    monkeypatch.setitem(paths.PATHS, "replay", wrong_for_views)
    recipe = attrs.evolve(Recipe.draw(0), idioms=("Cosine", "chunk", "dropout"))
    shown = described([examine(recipe, "replay")])
    assert "off by 3" in shown
    assert lines.LINES["chunk"] in shown
    assert "class Cosine" not in shown
