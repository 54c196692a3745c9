"""What clients may ask for, and the limits. A key that would be ignored is refused."""

from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

BODY_BYTES = 2**22
TEXTS = 128  # in one request: its prompts times `n`
QUEUE = 256  # texts that are being written or waiting
TOKENS = 4096  # of one answer, unless the model's context is longer

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0)]

# A list stops at its first bad item. An error for each of a million would take gigabytes.
_FIRST = Field(fail_fast=True)
Ids = Annotated[list[pydantic.StrictInt], _FIRST]

_BIASES = 1024
_NO_EFFECT = {
    *("model", "user", "store", "metadata", "parallel_tool_calls", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "cache_prompt"),
}
_NEUTRAL: dict[str, list[Any]] = {  # The values that ask for what the server does anyway.
    "best_of": [1],
    "suffix": [""],
    "echo": [False],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "top_k": [0, -1],
    "min_tokens": [0],
    "typical_p": [1],
    "length_penalty": [1],
    "ignore_eos": [False],
    "use_beam_search": [False],
    "skip_special_tokens": [True],
    "add_generation_prompt": [True],
    "chat_template_kwargs": [{}],
}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(pydantic.BaseModel):
    include_usage: bool = False


class Asked(pydantic.BaseModel, allow_inf_nan=False):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=TEXTS)] = 1
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16), _FIRST] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = pydantic.TypeAdapter(dict[str, Any]).validate_json(body)
            return cls.model_validate(cls._heeded(given))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else None
            raise Refusal(400, f"{name or 'the body'}: {first['msg']}", param=name) from None

    @classmethod
    def _heeded(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The keys that make a difference."""
        if (most := given.pop("max_completion_tokens", None)) is not None:
            given["max_tokens"] = most
        heeded = {}
        for key, value in given.items():
            if key in _NO_EFFECT or value in (None, *_NEUTRAL.get(key, ())):
                continue
            if key not in cls.model_fields:
                raise Refusal(400, f"{key[:60]}: this server does not support it", param=key[:60])
            if key == "logit_bias" and isinstance(value, dict) and len(value) > _BIASES:
                raise Refusal(400, f"{key}: it may have at most {_BIASES:,} ids", param=key)
            heeded[key] = value
        return heeded

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list beside each, if log-probabilities are wanted."""
        raise NotImplementedError


class Completion(Asked):
    prompt: str | Ids | Annotated[list[str], _FIRST] | Annotated[list[Ids], _FIRST] = ""
    max_tokens: Count = 16
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _count_first(cls, given: Any) -> Any:
        if isinstance(given, list) and len(given) > TEXTS and isinstance(given[0], str | list):
            raise Refusal(400, f"a request may ask for at most {TEXTS} texts", param="prompt")
        return given

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        one = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        return [self.prompt] if one else [*self.prompt]


class ChatCompletion(Asked):
    messages: Annotated[list[dict[str, Any]], _FIRST]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
