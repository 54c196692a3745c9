"""Opens "hf:NAME" as a model made of ordinary parts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

import lmloom
from lmloom_huggingface.checkpoint import Checkpoint
from lmloom_huggingface.configs import Options, family_of, first_position, labels_of, options_of
from lmloom_huggingface.families import TIE, Family
from lmloom_huggingface.repository import Repository
from lmloom_huggingface.tensors import Place, place_of
from lmloom_huggingface.tokenizer import Pretrained


class Hub(lmloom.ModelSource):
    """Opens GPT-2, Llama, BERT, DistilBERT and RoBERTa models as lmloom's own transformer.

    The name is "hf:OWNER/MODEL", with an optional "@REVISION", or "hf:FOLDER". It reads JSON and
    safetensors, and never code or a pickle.
    """

    def open(self, name: str) -> lmloom.Model:
        with Repository(name) as repository:
            config = repository.json("config.json", required=True)
            family = family_of(config)
            options = options_of(family, config)
            tokenizer = Pretrained(name=name).read(repository, config)
            checkpoint = Checkpoint(repository, family)

            def read(weight: str) -> Tensor:
                place = _place(family, weight, first_position(family, config))
                return place.extract(checkpoint.read(place.names))

            options |= _training(family, config)
            if "head.outputs" in options:
                options |= _task(options["head.outputs"], config, tokenizer)
            else:
                options |= _head(family, config, options, checkpoint)
            model = lmloom.build({"tokenizer": tokenizer}, overrides=options, weights=read)
            checkpoint.refuse_leftovers()
        return model

    def tokenizer(self, name: str) -> lmloom.Tokenizer:
        return Pretrained(name=name).fit(())


def _place(family: Family, weight: str, skipped: int = 0) -> Place:
    place = place_of(family, weight, skipped)
    assert place  # The family's own options have made this weight.
    return place


def _head(
    family: Family, config: Mapping[str, Any], options: Options, checkpoint: Checkpoint
) -> Options:
    """The files say what the config does not: whether there is a head, and a matrix of its own."""
    optional = family.masked and "MaskedLM" not in str(config.get("architectures"))
    if optional and _place(family, "head.transform.linear.weight").names[0] not in checkpoint:
        return {"head.outputs": "none"}
    output, embedding = (_place(family, f"{end}.weight").names for end in ("head", "embedding"))
    if options[TIE] and output[0] in checkpoint:
        return {TIE: checkpoint.read(output).equal(checkpoint.read(embedding))}
    return {}


def _task(outputs: str, config: Mapping[str, Any], tokenizer: Pretrained) -> Options:
    if not tokenizer.starts_with_bos:
        raise lmloom.LmloomError(
            f"it gives {outputs} to texts without a BOS, and ours all have one"
        )
    name = "classification" if outputs == "labels" else "tagging"
    # Its tags may be IOB1, where an entity need not begin with B.
    task = {"type": name} | ({"well_formed": False} if outputs == "tags" else {})
    return {"head.labels": labels_of(config), "objective": name, "task": task}


def _training(family: Family, config: Mapping[str, Any]) -> Options:
    """What a spec that starts from the model inherits."""
    rate = config.get(family.dropout, 0.1) if family.dropout else 0
    dropout = {"type": "dropout", "rate": rate, "sites": ["embedding", "hidden"]}
    return {"objective": "mlm" if family.masked else "mle", "regularizer": [dropout] * bool(rate)}
