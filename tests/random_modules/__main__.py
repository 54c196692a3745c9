import argparse
import contextlib
import os
import sys
import tempfile

import attrs

from random_modules.hunt import FAULTS, hunt, smallest, table
from random_modules.parts import KINDS, Recipe
from random_modules.paths import PATHS


def main():
    parser = argparse.ArgumentParser("python -m random_modules")
    parser.add_argument("first", type=int, help="a seed")
    parser.add_argument("end", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--paths", nargs="+", choices=PATHS, help="in place of the usual ones")
    parser.add_argument("--idioms", nargs="*", type=str, help="in place of those drawn")
    parser.add_argument("--kind", choices=KINDS, help="in place of the one drawn")
    parser.add_argument("--source", action="store_true", help="print the source, and run nothing")
    parser.add_argument("--all", action="store_true", help="list refusals and plain steps too")
    options = parser.parse_args()

    changes = {} if options.idioms is None else {"idioms": tuple(options.idioms)}
    changes |= {"kind": options.kind} if options.kind else {}
    seeds = range(options.first, options.end or options.first + 1)
    recipes = [attrs.evolve(Recipe.draw(seed), **changes) for seed in seeds]
    if options.source:
        print(*(recipe.source for recipe in recipes), sep="\n\n")
        return 0

    outcomes = []
    for outcome in hunt(recipes, options.paths):
        outcomes.append(outcome)
        if outcome.result in FAULTS:
            print(smallest(outcome), flush=True)
        elif options.all and (outcome.result != "fast" or outcome.detail):
            print(outcome, flush=True)
    print(table(outcomes))
    return any(outcome.result in FAULTS for outcome in outcomes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ |= {"LMLOOM_REGISTRY": "", "LMLOOM_CACHE": scratch}
        sys.exit(main())
