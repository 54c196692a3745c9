"""Puts the parts of some seeds through the paths, and sums up how each path fared."""

import collections
import time
import traceback
import warnings

import attrs

import lmloom
from random_modules.parts import Recipe
from random_modules.paths import PATHS, Different, Unsound

FAULTS = ("different", "crashed")
RESULTS = ("fast", "plain", "refused", "unsound", *FAULTS)


@attrs.frozen
class Outcome:
    """Of the `RESULTS`, "fast" and "plain" mean the same numbers, and say how they were got."""

    recipe: Recipe
    path: str
    result: str
    detail: str = ""
    seconds: float = 0.0

    @property
    def heading(self):
        recipe = self.recipe
        part = f"{recipe.kind} of width {recipe.width} with {' '.join(recipe.idioms)}"
        return f"{self.path}, {self.result}: seed {recipe.seed}, {part}"

    def __str__(self):
        return f"{self.heading}\n  {self.detail}".strip()


def usual_paths(recipe):
    """Every part takes the cheap paths that can bear on it. The compilers get a share."""
    rare = {
        "sparse": "sparse=True" in recipe.source,
        "chunked": recipe.kind == "projection" or recipe.seed % 10 == 0,
        "aot_eager": recipe.seed % 40 == 39,
        "inductor": recipe.seed % 1000 == 999,
    }
    return [path for path in PATHS if rare.get(path, True)]


def attempt(recipe, path, draw):
    try:
        with recipe.installed(), warnings.catch_warnings(action="ignore"):
            return ("fast" if PATHS[path](recipe, draw) else "plain"), ""
    except lmloom.LmloomError as error:
        return "different" if isinstance(error, lmloom.Diverged) else "refused", str(error)
    except Unsound as error:
        return "unsound", str(error)
    except Different as error:
        return "different", str(error)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "site-packages" not in frame.filename]
        return "crashed", "".join([*traceback.format_list(ours[-4:]), repr(error)])


def examine(recipe, path):
    """Rounding can tip a threshold such as `topk`. So a difference has to show in other weights."""
    started = time.process_time()
    result, detail = attempt(recipe, path, 0)
    if result == "different":
        others = [attempt(recipe, path, draw) for draw in (1, 2)]
        if all(other not in FAULTS for other, _ in others):
            result, detail = others[0][0], f"only with the first weights: {detail}"
    return Outcome(recipe, path, result, detail, time.process_time() - started)


def hunt(recipes, paths=None):
    for recipe in recipes:
        for path in paths or usual_paths(recipe):
            yield examine(recipe, path)


def smallest(outcome):
    """The same fault, with as few idioms as show it."""
    for idiom in outcome.recipe.idioms:
        fewer = tuple(other for other in outcome.recipe.idioms if other != idiom)
        smaller = examine(attrs.evolve(outcome.recipe, idioms=fewer), outcome.path)
        if smaller.result == outcome.result:
            outcome = smaller
    return outcome


def described(faults):
    """The first in its smallest form and with its source, and then a line for each."""
    first = smallest(faults[0])
    return "\n".join([str(first), first.recipe.source, *(fault.heading for fault in faults)])


def table(outcomes):
    counts, seconds = collections.Counter(), collections.Counter()
    for outcome in outcomes:
        counts[outcome.path, outcome.result] += 1
        seconds[outcome.path] += outcome.seconds
    rows = [("path", *RESULTS, "seconds")]
    rows += [
        (path, *(counts[path, result] for result in RESULTS), round(seconds[path]))
        for path in PATHS
        if path in seconds
    ]
    return "\n".join("".join(f"{cell:>10}" for cell in row) for row in rows)
