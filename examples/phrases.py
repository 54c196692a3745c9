"""Print random stretches of the texts in a table, as unlabelled text for a teacher to label."""

import argparse
import random

import lmloom

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help='CSV, TSV or JSON Lines with a column "text"')
parser.add_argument("--each", type=int, default=6, help="stretches to draw from each text")
options = parser.parse_args()

draw, phrases = random.Random(0), {}
for record in lmloom.records(lmloom.Source(options.file), columns={"text": "The header"}):
    words = record.text("text").split()
    for _ in range(options.each):
        length = draw.randint(1, min(len(words), 8))
        start = draw.randint(0, len(words) - length)
        phrases[" ".join(words[start : start + length])] = None
print(*phrases, sep="\n")
