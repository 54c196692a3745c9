"""The model as clients see it, and the loop that runs it.

Jobs come in by a queue, and each reports by a callback.
"""

import functools
import json
import logging
import queue
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch

import lmloom
from lmloom_chat.parsing import Piece
from lmloom_chat.server.protocol import TEXTS, TOKENS, Asked, ChatCompletion, Completion, Refusal
from lmloom_chat.server.sampling import NotingSampler, Token, ranked, tokens_of
from lmloom_chat.server.turn import Reader, Turn

_ROWS = 32

_WORD = 64  # characters that one token may stand for, such as the one for an unknown word


class Update(NamedTuple):
    """`cached` counts the tokens of the job's prompt that the model did not read again."""

    job: "Job"
    piece: Piece = Piece()
    tokens: Sequence[Token] = ()
    finish: str | None = None
    echo: bool = False
    cached: int = 0
    refusal: Refusal | None = None


@attrs.define(eq=False)
class Job:
    """One text to write. The first `hidden` ids of its prompt are ours, and not the client's."""

    asked: Asked
    prompt: list[int]
    hidden: int
    options: dict[str, Any]
    report: Callable[[Update], None]
    echo: bool = False
    reader: Reader | None = None
    constraint: lmloom.Processor | None = None
    cancelled: bool = False


class Batcher:
    def __init__(
        self,
        model: lmloom.Model,
        *,
        model_defaults: bool = True,
        cache_bytes: int = 0,
        draft: str | None = None,
    ) -> None:
        self._new_engine = functools.partial(
            lmloom.Engine, model, rows=_ROWS, cache_bytes=cache_bytes, draft=draft
        )
        self.model, self._engine = model, self._new_engine()
        # The model's repetition penalty is left to our sampler, which must first see the logits.
        defaults = model.tokenizer.generation_defaults if model_defaults else {}
        self._penalty = defaults.get("repetition_penalty")
        self._options: dict[str, Any] = {"bos": False, "model_defaults": model_defaults}
        if self._penalty:
            self._options["repetition_penalty"] = 1.0
        # It refuses defaults that no processor implements, and a model with no next token.
        model.generate([], decoder="sampling", **self._options)
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._running: dict[lmloom.Request, tuple[Job, NotingSampler]] = {}

    def submit(self, job: Job) -> None:
        self._waiting.put(job)

    def stop(self) -> None:
        self._waiting.put(None)

    def run(self) -> None:
        while True:
            while not (self._running and self._waiting.empty()):
                if (job := self._waiting.get()) is None:
                    return
                self._start(job)
            try:
                self._step()
            except Exception as error:  # The model itself has failed, as for want of memory.
                for job, _ in self._running.values():
                    _fail(job, error)
                self._running, self._engine = {}, self._new_engine()

    def _start(self, job: Job) -> None:
        if job.cancelled:
            return
        try:
            if job.echo:
                job.report(Update(job, tokens=self._scored(job), echo=True))
            decoder = NotingSampler(self.model, job.asked, self._penalty)
            processors = [p for p in (decoder.witness, job.constraint) if p]
            request = self._engine.submit(
                job.prompt, decoder=decoder, processors=processors, **self._options, **job.options
            )
            self._running[request] = job, decoder
        except Exception as error:
            _refuse(job, error)

    def _step(self) -> None:
        for request, (job, _) in [*self._running.items()]:
            if job.cancelled:
                self._end(request)
        for request, text in self._engine.step().items():
            job, decoder = self._running[request]
            tokens, decoder.tokens = decoder.tokens, []
            try:
                update = _update(job, request, text, tokens)
            except Exception as error:
                self._end(request)
                _refuse(job, error)
                continue
            if update.finish:
                self._end(request)
            job.report(update)

    def _end(self, request: lmloom.Request) -> None:
        self._engine.cancel(request)
        del self._running[request]

    def _scored(self, job: Job) -> list[Token]:
        """The tokens of the client's prompt."""
        model, count, own = self.model, job.asked.alternatives, job.prompt[job.hidden :]
        if count is None or not own[1:]:
            return [*map(Token, own)]
        ids = torch.tensor(job.prompt, device=model.device)
        targets, log_probs = ids[job.hidden + 1 :], model.spec.projection.log_probs
        with lmloom.inference(model):
            hidden = model.advance(ids[None, :-1])[0][0, job.hidden :]
            ranks = model.map_logits(
                hidden, lambda z, rows: ranked(log_probs(z), targets[rows], count)
            )
        return [Token(own[0]), *tokens_of(own[1:], ranks)]


def _update(job: Job, request: lmloom.Request, text: str, tokens: list[Token]) -> Update:
    finish: str | None = None
    if request.done:
        finish = "length" if request.result().finish == "length" else "stop"
    piece = Piece(content=text)
    if job.reader:
        piece, finish = job.reader.read(text, [token.symbol for token in tokens], finish)
    return Update(job, piece, tokens, finish, cached=request.cached_tokens)


def _refuse(job: Job, error: Exception) -> None:
    """A constraint that cannot be met is the client's to change, so the client is told why."""
    if job.constraint and isinstance(error, lmloom.LmloomError):
        job.report(Update(job, refusal=Refusal(400, str(error))))
    else:
        _fail(job, error)


def _fail(job: Job, error: Exception) -> None:
    logging.getLogger(__name__).error("a request has failed", exc_info=error)
    refusal = Refusal(500, "the model has failed. The server's log says why.")
    job.report(Update(job, refusal=refusal))


class Prompt(NamedTuple):
    ids: list[int]
    hidden: int = 0  # the BOS that we put first
    text: str = ""
    turn: Turn | None = None  # of a chat


class Service:
    """`load` counts the jobs of the exchanges that are under way."""

    def __init__(self, batcher: Batcher, name: str, *, special_tokens: bool) -> None:
        self.batcher, self.name, self.load = batcher, name, 0
        self.tokenizer, spec = batcher.model.tokenizer, batcher.model.spec
        self._special_tokens = special_tokens
        self.template = lmloom.chat_template(spec)
        self.longest = max(spec.model.context, TOKENS)
        self.context = self.longest if spec.encoder.recurrent else spec.model.context
        self.ending: int | None = None
        self._widest = max(_WORD, *map(len, self.tokenizer.vocabulary))

    def prompts(self, asked: Asked) -> list[Prompt]:
        if (asked.max_tokens or 0) > self.longest:
            raise Refusal(400, f"max_tokens is at most {self.longest:,}", param="max_tokens")
        self._refuse_unknown([*asked.logit_bias], "logit_bias")
        prompts = self._prompts(asked)
        for prompt in prompts:
            self._refuse_more(len(prompt.ids), "tokens")
        return prompts

    def _prompts(self, asked: Asked) -> list[Prompt]:
        if isinstance(asked, ChatCompletion):
            return [self._chat_prompt(asked)]
        assert isinstance(asked, Completion)
        if len(asked.prompts) * asked.n > TEXTS:
            raise Refusal(400, f"a request may ask for at most {TEXTS} texts", param="prompt")
        return [*map(self._prompt, asked.prompts)]

    def _chat_prompt(self, asked: ChatCompletion) -> Prompt:
        if self.ending is None:
            self.ending = self.template.ending(self.tokenizer)
        self._refuse_more(len(asked.messages), "messages")
        tools = None if asked.tool_choice == "none" else asked.tools
        talk = lmloom.Conversation.of(
            asked.messages, tools=tools, variables=asked.chat_template_kwargs
        )
        texts = [m["content"] for m in talk.messages]
        others = [talk.tools, talk.variables, *(m.get("tool_calls") for m in talk.messages)]
        texts += [json.dumps(value, ensure_ascii=False) for value in others if value]
        self._refuse_more(sum(map(len, texts)), "characters", self._widest)
        turn = Turn(asked, talk, self.template, self.tokenizer)
        return Prompt(turn.ids, turn=turn)

    def _prompt(self, given: str | list[int]) -> Prompt:
        """Ids are taken as they are. A text gets the BOS that other tools would give it."""
        tokenizer = self.tokenizer
        if not isinstance(given, str):
            self._refuse_more(len(given), "tokens")
            self._refuse_unknown(given, "prompt")
            return Prompt(given or [tokenizer.bos], int(not given), tokenizer.decode(given))
        self._refuse_more(len(given), "characters", self._widest)
        if self._special_tokens:
            runs = tokenizer.tokenize_around(tokenizer.split_at_special(given))
            ids = [symbol for run in runs for symbol in run]
        else:
            ids = tokenizer.encode(given)
        if not ids or (tokenizer.adds_bos and ids[0] != tokenizer.bos):
            return Prompt([tokenizer.bos, *ids], 1, given)
        return Prompt(ids, 0, given)

    def _refuse_more(self, count: int, unit: str, per_token: int = 1) -> None:
        """What cannot possibly fit is refused before any work is spent on it."""
        if count > self.context * per_token:
            context = f"this model's context is {self.context:,} tokens"
            message = f"the prompt has {count:,} {unit}, and {context}"
            raise Refusal(400, message, code="context_length_exceeded")

    def _refuse_unknown(self, ids: list[int], param: str) -> None:
        if not all(0 <= symbol < self.tokenizer.size for symbol in ids):
            raise Refusal(
                400, f"{param}: ids go from 0 to {self.tokenizer.size - 1:,}", param=param
            )
