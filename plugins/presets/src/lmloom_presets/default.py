import attrs

import lmloom


@attrs.frozen
class Default(lmloom.Preset):
    def fill(self, corpus, given):
        return {
            "data": {"type": "text"},
            "tokenizer": {"type": "byte"},
            "model": {"context": 64},
            "encoder": {"type": "transformer"},
            "projection": {"type": "softmax"},
            "objective": {"type": "mle"},
            "optimizer": {"type": "muon"},
            "schedule": {"type": "linear"},
            "train": {"steps": 300},
        }
