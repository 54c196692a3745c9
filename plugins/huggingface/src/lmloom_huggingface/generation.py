"""What a model's files say about generating: where to stop, and what only transformers would do."""

import warnings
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


def warn_of_constraints(repository: Repository, config: Mapping[str, Any], context: int) -> None:
    """They leave the model's scores alone, so they are no reason to refuse it."""
    own = repository.side_file(GENERATION)
    vetting.vet(f"{repository}: {GENERATION}", own, vetting.GENERATION)
    settings = own or config  # Older models keep them in config.json.
    active = [k for k, off in vetting.CONSTRAINTS.items() if settings.get(k) not in (None, off)]
    if isinstance(window := config.get("sliding_window"), int) and 0 < window < context:
        active.append("sliding_window")
    if active:
        warnings.warn(
            f"{repository}: transformers would generate with its {', '.join(active)}, and lmloom "
            "does not. Give `generate` the options that you want. Scores are not affected.",
            stacklevel=1,
        )
