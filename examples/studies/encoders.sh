#!/bin/sh
# Four encoders of about 170,000 parameters, each at the better of two rates.
exec lmloom sweep "$(dirname "$0")/base.toml" --out runs/encoders --seeds 3 \
  --vary 'encoder={type="rnn", width=192}, {type="lstm", width=116}, {type="gru", width=132}' \
  --vary 'encoder={type="transformer", width=74, feed_forward={expansion=4}}' \
  --vary optimizer.lr=0.01,0.03 --best-over optimizer.lr "$@"
