"""Makes a run of every kind, for every later version to open. Run it once for a release, from an
install that is not editable: `python tests/releases/kinds.py /runs`, and keep it as kinds-X.Y."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import attrs

import lmloom

sys.path.insert(0, str(Path(__file__).parents[1]))
from releases.stored import PROBE, TABLE, TEXT, StopHalfway

LINES = [line.split() for line in TEXT.splitlines()]
TAGS = "".join(
    f"the O\n{who} B-PER\n{does} O\nthe O\n{what} B-MISC\n\n" for _, who, does, _, what in LINES
)
PAIRS = "source,target\n" + "".join(f"{who} {what},{what} {who}\n" for _, who, _, _, what in LINES)
LIKED = "prompt,chosen,rejected\n" + "".join(
    f"the {who} {does}, the {what}, {does} {does}\n" for _, who, does, _, what in LINES
)
PROMPTS = "".join(f"{' '.join(words[:3])}\n" for words in LINES)


@attrs.frozen
class Sharp(lmloom.Projection):
    """A class that no plugin supplies."""

    power: float = 1.0

    def log_probs(self, logits):
        return (logits * self.power).log_softmax(-1)


def data(reader, text):
    return {"data": {"type": reader, "train": {"text": text}, "validation": 0.2}}


def specs(folder):
    """In the order in which they depend on each other. `folder` holds the runs."""
    pace = {"train": {"steps": 8, "batch_size": 4, "eval_every": 4, "device": "cpu"}}
    small = pace | {
        "tokenizer": "word",
        "model": {"context": 12},
        "encoder": {"width": 4, "layers": 1, "feed_forward": {"expansion": 1}},
    }
    tuned = pace | {"model": {"from": f"{folder}/base"}}
    student = small | {"encoder": {"type": "gru", "width": 3}}
    return {
        "base": small | data("text", TEXT),
        "halfway": student | data("text", TEXT) | {"regularizer": [{"type": "dropout"}]},
        "bare-class": small | data("text", TEXT) | {"projection": Sharp(power=2)},
        "tagger": small | data("conll", TAGS),
        "classifier": tuned | data("table", TABLE),
        "translator": small | data("pairs", PAIRS),
        "student": student
        | data("text", TEXT)
        | {"tokenizer": {"from": f"{folder}/base"}}
        | {"objective": {"type": "kl", "teacher": f"{folder}/base"}},
        "label-student": student
        | data("table", TABLE)
        | {"objective": {"type": "kl", "teacher": f"{folder}/classifier", "label_weight": 0.5}},
        "reward": tuned | data("preferences", LIKED) | {"objective": "reward"},
        "dpo": tuned | data("preferences", LIKED),
        "ppo": tuned
        | data("text", PROMPTS)
        | {"objective": {"type": "ppo", "reward": f"{folder}/reward", "max_tokens": 3}},
        "hub-gpt2": pace | data("text", TEXT) | {"model": {"from": f"hf:{folder}/gpt2"}},
        "hub-bert": pace | data("table", TABLE) | {"model": {"from": f"hf:{folder}/bert"}},
    }


def answer(model):
    outputs = model.spec.head.outputs
    if outputs == "tokens":
        return [*model.score(PROBE).log_probs]
    texts = {"labels": [PROBE], "tags": PROBE.split(), "reward": ["the dyer", " winds"]}[outputs]
    return model.label_logits([lmloom.Example(texts)])[0].flatten().tolist()


def resumed(spec, run):
    """Four steps beyond its end. It names the data, and the models that it depends on."""
    named = {key: spec[key] for key in ("data", "objective", "projection") if key in spec}
    named |= {"model": spec["model"]} if "from" in spec["model"] else {}
    return lmloom.train(named, run, overrides={"train.steps": 12}, resume=True, progress=False)


def save_hub_folders(folder):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    pieces, letters = tokenizers.BertWordPieceTokenizer(), tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator([TEXT], 50, show_progress=False)
    pieces = tokenizers.BertWordPieceTokenizer(pieces.get_vocab())
    letters.train_from_iterator([TEXT], 275, show_progress=False, special_tokens=["<|endoftext|>"])
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"max_position_embeddings": 24, "initializer_range": 0.5}
    for name, cls, tokenizer, more in (
        ("bert", transformers.BertForMaskedLM, pieces, {"intermediate_size": 4}),
        ("gpt2", transformers.GPT2LMHeadModel, letters, {"bos_token_id": 0, "eos_token_id": 0}),
    ):
        config = cls.config_class(vocab_size=tokenizer.get_vocab_size(), **sizes, **more)
        cls(config).save_pretrained(folder / name)
        tokenizer.save(str(folder / name / "tokenizer.json"))


def main(folder):
    save_hub_folders(folder)
    expected = {}
    for name, spec in specs(folder).items():
        with contextlib.suppress(lmloom.Interrupted):
            lmloom.train(spec | {"callback": [StopHalfway()] * (name == "halfway")}, folder / name)
        model = lmloom.load(folder / name, parts=[Sharp])
        with tempfile.TemporaryDirectory() as scratch:
            longer = resumed(spec, shutil.copytree(folder / name, Path(scratch, name)))
        expected[name] = {
            "answer": answer(model),
            "resumed": answer(longer),
            "loss": longer.history[-1]["validation"]["loss"],
        }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    for lock in folder.rglob(".lock"):
        lock.unlink()
    for name in ("bert", "gpt2"):  # The runs have all that they need of these.
        shutil.rmtree(folder / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
