#!/bin/sh
# One transformer with three projections, each at the better of two rates.
exec lmloom sweep "$(dirname "$0")/base.toml" --out runs/projections --seeds 3 \
  --set encoder.width=64 --set encoder.feed_forward.expansion=4 \
  --vary projection.type=softmax,entmax,sparsemax \
  --vary optimizer.lr=0.01,0.03 --best-over optimizer.lr "$@"
