"""What a model's files say about generating: where to stop, and what to do to the logits."""

from collections.abc import Mapping
from typing import Any

from lmloom_huggingface import vetting
from lmloom_huggingface.repository import Repository

GENERATION = "generation_config.json"


def end_ids(settings: Mapping[str, Any], file: str = "config.json") -> list[int]:
    given = settings.get("eos_token_id")
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if not all(isinstance(each, int) and each >= 0 for each in ids):
        raise vetting.unimplemented("eos_token_id", given, file)
    return ids


def constraints(repository: Repository, config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that change even a greedy text, or that may. They leave the scores alone."""
    own = repository.json(GENERATION)
    settings = own or config  # Older models keep them in config.json.
    active = (k for k, off in vetting.CONSTRAINTS.items() if settings.get(k) not in (None, off))
    return {key: settings[key] for key in active} | vetting.unknown(own, vetting.GENERATION)
