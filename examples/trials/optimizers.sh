#!/bin/sh
# Three candidates whose verdicts are known beforehand. It takes 20 minutes.
here=$(dirname "$0")
lmloom --registry "$here/registry.toml" trial "$here/deep.toml" --budget 20min --out runs/optimizers \
    --try optimizer=slow-adamw --try "$here/plain-sgd.toml" --try optimizer=muon "$@"
