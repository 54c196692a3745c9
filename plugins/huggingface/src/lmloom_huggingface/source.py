"""Opens "hf:NAME" as a model made of ordinary parts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

import lmloom
from lmloom_huggingface import vetting
from lmloom_huggingface.checkpoint import Checkpoint
from lmloom_huggingface.configs import (
    KEYS,
    Options,
    family_of,
    first_position,
    labels_of,
    options_of,
)
from lmloom_huggingface.definitions import Definition, read_definition
from lmloom_huggingface.families import CONTEXT, SEGMENTS, TIE, Family
from lmloom_huggingface.frames import Frame
from lmloom_huggingface.generation import warn_of_constraints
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
            files, outputs = read_definition(repository, config), options.get("head.outputs")
            tokenizer = Pretrained(name=name).read(repository, config, files)
            _refuse_other_inputs(family, config, files, tokenizer)
            checkpoint = Checkpoint(repository, family)

            def read(weight: str) -> Tensor:
                place = _place(family, weight, first_position(family, config))
                tensor = place.extract(checkpoint.read(place.names))
                return tensor[: options[SEGMENTS]] if weight == f"{SEGMENTS}.weight" else tensor

            options |= _training(family, config)
            options |= (
                _task(outputs, config) if outputs else _head(family, config, options, checkpoint)
            )
            if outputs == "labels":
                tokenizer, options[SEGMENTS] = _for_pairs(files, tokenizer, options[SEGMENTS])
            model = lmloom.build({"tokenizer": tokenizer}, overrides=options, weights=read)
            checkpoint.refuse_leftovers()
            vetting.vet(f"{repository}: config.json", config, vetting.CONFIG, KEYS)
            if not (outputs or family.masked):
                warn_of_constraints(repository, config, options[CONTEXT])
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
        checkpoint.share(embedding[0], output[0])
        return {TIE: checkpoint.read(output).equal(checkpoint.read(embedding))}
    return {}


def _refuse_other_inputs(
    family: Family, config: Mapping[str, Any], files: Definition, tokenizer: Pretrained
) -> None:
    """Our texts start with one BOS and, if they are read both ways, end with one EOS."""
    frame, outputs = Frame.of(files.engine), family.options.get("head.outputs")
    if outputs and not frame.before:
        raise lmloom.LmloomError(
            f"it gives {outputs} to texts without a BOS, and ours all have one"
        )
    closed = len(frame.after) == family.masked or not (family.masked or outputs == "labels")
    if len(frame.before) > 1 or (frame.before and not closed):
        raise vetting.unimplemented("post_processor", frame.shown(files.engine), "its tokenizer")
    if family.after_padding:  # There, the padding token takes up no position, wherever it is.
        pad = first_position(family, config) - 1
        spelled = files.engine.encode(tokenizer.decode([pad] * (0 <= pad < tokenizer.size))).ids
        if pad in (tokenizer.bos, tokenizer.eos, tokenizer.mask, *spelled):
            raise vetting.unimplemented("pad_token_id", pad)


def _for_pairs(files: Definition, tokenizer: Pretrained, segments: int) -> tuple[Pretrained, int]:
    """A classifier's separator, and how many of its segment vectors transformers ever uses."""
    frame = Frame.of(files.engine)
    ours = Frame.ours(tokenizer.bos, frame.between, frame.after)
    if not any(frame.segments) or "token_type_ids" not in files.settings.get(
        "model_input_names", ()
    ):
        segments = min(segments, 1)
    alike = frame.pair == ours.pair and (segments < 2 or frame.segments == ours.segments)
    return tokenizer.separated_by(frame.between if alike and frame.between else None), segments


def _task(outputs: str, config: Mapping[str, Any]) -> Options:
    name = "classification" if outputs == "labels" else "tagging"
    # Its tags may be IOB1, where an entity need not begin with B.
    task = {"type": name} | ({"well_formed": False} if outputs == "tags" else {})
    return {"head.labels": labels_of(config), "objective": name, "task": task}


def _training(family: Family, config: Mapping[str, Any]) -> Options:
    """What a spec that starts from the model inherits."""
    rate = config.get(family.dropout, 0.1) if family.dropout else 0
    dropout = {"type": "dropout", "rate": rate, "sites": ["embedding", "hidden"]}
    return {"objective": "mlm" if family.masked else "mle", "regularizer": [dropout] * bool(rate)}
