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
Ids = list[pydantic.StrictInt]

_NO_EFFECT = ("model", "user", "store", "metadata", "parallel_tool_calls", "service_tier")
_NEUTRAL = {
    "best_of": 1,
    "suffix": "",
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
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


class Asked(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=TEXTS)] = 1
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=1024
    )
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = pydantic.TypeAdapter(dict[str, Any]).validate_json(body)
            idle = [k for k, v in given.items() if k in _NO_EFFECT or v in (None, _NEUTRAL.get(k))]
            return cls.model_validate({key: given[key] for key in given.keys() - idle})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])[:60] if first["loc"] else None
            unknown = first["type"] == "extra_forbidden"
            problem = "this server does not support it" if unknown else first["msg"]
            raise Refusal(400, f"{name or 'the body'}: {problem}", param=name) from None

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list beside each, if log-probabilities are wanted."""
        raise NotImplementedError


class Completion(Asked):
    prompt: str | Ids | list[str] | list[Ids] = ""
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        one = isinstance(self.prompt, str) or all(isinstance(each, int) for each in self.prompt)
        return [self.prompt] if one else [*self.prompt]


class ChatCompletion(Asked):
    messages: list[dict[str, Any]]
    max_tokens: Annotated[int, Field(ge=0)] | None = Field(
        default=None, validation_alias=pydantic.AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
