"""Any of our tokenizers as the two files that transformers reads."""

import json
from typing import Any

import tokenizers

import lmloom
from lmloom_huggingface.family import Family
from lmloom_huggingface.frames import Frame
from lmloom_huggingface.recipes import RECIPES
from lmloom_huggingface.tokenizer import Pretrained


class PortableTokenizer:
    """The tokenizer's own `tokenizer_json`, and special tokens for any ids that it leaves out."""

    def __init__(self, spec: lmloom.Spec) -> None:
        tokenizer, masked = spec.tokenizer, spec.objective.masked
        both_ways = spec.encoder.direction == "bidirectional"
        self.engine = tokenizers.Tokenizer.from_str(tokenizer.tokenizer_json())  # type: ignore[attr-defined]
        roles: dict[str, int | None] = {
            "eos": tokenizer.eos,
            "bos": tokenizer.bos,
            "unk": tokenizer.unknown,
        }
        roles |= {"cls": tokenizer.bos, "sep": tokenizer.eos} if both_ways else {}
        roles |= {"mask": tokenizer.mask} if masked else {}
        self.size = max(tokenizer.size, (tokenizer.mask + 1) * masked)
        self.tokens = {role: self._token(role, i) for role, i in roles.items() if i is not None}
        pads = filter(None, (t.content for t in self._special() if t.content in ("[PAD]", "<pad>")))
        self.tokens["pad"] = next(pads, self.tokens["eos"])
        self.pad = self.engine.token_to_id(self.tokens["pad"])
        self.chat_template = getattr(tokenizer, "chat_template", "")
        if spec.data and lmloom.as_table(spec.data)["type"] == "chat":
            self.chat_template = lmloom.get("chat_template", "default")().source(tokenizer)
        if not isinstance(tokenizer, Pretrained) or tokenizer.reads_pairs:
            self._frame(spec)

    def suits(self, family: Family) -> bool:
        """Whether transformers would leave the ids and the positions alone in that family."""
        if family.after_padding and not (
            self.pad == 1 and self.tokens["pad"] != self.tokens["eos"]
        ):
            return False
        if not (recipe := family.overrules_tokenizer_class and RECIPES.get(family.tokenizer_class)):
            return True
        own = json.loads(self.engine.to_str())
        if own["model"]["type"] != recipe.model:
            return False
        rebuilt = json.loads(recipe.build(own, recipe.defaults).to_str())
        return all(own[step] == rebuilt[step] for step in ("normalizer", "pre_tokenizer", "model"))

    def _frame(self, spec: lmloom.Spec) -> None:
        """Have it put round each text what the model has always seen there."""
        tokenizer, theirs = spec.tokenizer, Frame.of(self.engine)
        end = [tokenizer.eos] * (spec.encoder.direction == "bidirectional")
        ours = Frame.ours(tokenizer.bos, list(tokenizer.separator), end)
        if getattr(spec.encoder, "segments", 0) < 2:
            theirs = theirs._replace(segments=ours.segments)
        if theirs != ours:
            ours.apply(self.engine)

    def _special(self) -> list[tokenizers.AddedToken]:
        return [token for token in self.engine.get_added_tokens_decoder().values() if token.special]

    def _token(self, role: str, number: int) -> str:
        if self.engine.id_to_token(number) is None:
            name = "[MASK]" if role == "mask" else "<|endoftext|>"
            while self.engine.token_to_id(name) is not None:  # It was a word of the corpus.
                name += "_"
            self.engine.add_special_tokens([name])
        if not isinstance(token := self.engine.id_to_token(number), str):
            raise lmloom.LmloomError(f"the tokenizer has unused ids below its {role}, {number}")
        return token

    def settings(self, context: int, *, segments: bool) -> dict[str, Any]:
        """The content of tokenizer_config.json."""
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": context,
            "model_input_names": ["input_ids", *["token_type_ids"] * segments, "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **{f"{role}_token": token for role, token in self.tokens.items()},
            **({"chat_template": self.chat_template} if self.chat_template else {}),
        }
