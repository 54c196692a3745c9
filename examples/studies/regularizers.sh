#!/bin/sh
# Each regularizer at its defaults, on an LSTM that reads the first 22 kB nine times.
exec lmloom sweep "$(dirname "$0")/base.toml" --out runs/regularizers --seeds 3 \
  --set data.test=0.96 --set train.eval_every=20 \
  --set encoder.type=lstm --set encoder.width=128 \
  --vary 'regularizer=[], [{type="dropout"}], [{type="weight-drop"}], [{type="weight-decay"}]' \
  --vary 'regularizer=[{type="label-smoothing"}], [{type="entropy"}]' \
  --vary 'regularizer=[{type="layer-norm"}], [{type="batch-norm"}]' "$@"
