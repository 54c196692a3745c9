"""A model's own answers to some prompts, as a batch to train on."""

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_rlhf.policy import spread


@attrs.frozen(kw_only=True)
class Rollouts:
    """`log_probs` is [answers, time], as the batch is. `entropy` is summed over all tokens.

    Both are those of the distribution at `temperature`.
    """

    batch: lmloom.Batch
    log_probs: Tensor
    entropy: Tensor
    prompts: list[str]
    answers: list[str]
    ended: int
    temperature: float


def prompts_of(model: lmloom.Network, batch: lmloom.Batch, room: int) -> list[list[int]]:
    """Each example's context, or each whole document, without BOS.

    That of a conversation is whole, since its template decides how it starts. Only under
    `data.too_long = "truncate"` can one be longer than the `room`, and then it keeps its end.
    """
    examples = isinstance(model.spec.data, lmloom.ExampleData)
    stops = batch.prefix if examples and batch.prefix is not None else batch.real_mask.sum(1)
    ended = int(examples and model.spec.model.end_prompt)  # Sampling will add that EOS again.
    zeros = torch.zeros_like(stops)
    starts = zeros if examples else batch.extras.get("start", zeros)
    rows = zip(batch.ids.tolist(), stops.tolist(), starts.tolist(), strict=True)
    first = int(ending_of(batch) is None)
    prompts = [ids[first : stop - ended] for ids, stop, start in rows if not start]
    return [prompt[max(len(prompt) - room, 0) :] for prompt in prompts[:: batch.group]]


def ending_of(batch: lmloom.Batch) -> int | None:
    """In a batch of conversations, the one target of a row is the token that ends an answer."""
    is_chat = batch.examples and isinstance(batch.examples[0], lmloom.Conversation)
    return int(batch.pick(batch.targets)[0]) if is_chat else None


def tempered(log_probs: Tensor, temperature: float) -> Tensor:
    return log_probs if temperature == 1 else (log_probs / temperature).log_softmax(-1)


def log_probs_at(model: lmloom.Network, batch: lmloom.Batch, temperature: float) -> Tensor:
    """The scored tokens' log-probabilities, as `sample` has them at that temperature."""
    targets, log_probs = batch.pick(batch.targets)[:, None], model.spec.projection.log_probs

    def of_targets(logits: Tensor, rows: slice) -> Tensor:
        return tempered(log_probs(logits), temperature).gather(-1, targets[rows])[:, 0]

    return model.map_logits(batch.pick(model.encode(batch)), of_targets)


def sample(
    model: lmloom.Network,
    prompts: list[list[int]],
    limit: int,
    generator: torch.Generator | None,
    *,
    ending: int | None = None,
    temperature: float = 1.0,
    rows: int | None = None,
) -> Rollouts:
    """Draw answers from the model's whole distribution at a temperature, where 0 is greedy.

    `ending` is that of a conversation, and `rows` is as for a `Frontier`.
    """
    bos, stop = ending is None, [] if ending is None else [ending]
    frontier = lmloom.Frontier(model, prompts, limit, stop, bos=bos, reply=not bos, rows=rows)
    tokenizer = model.tokenizer
    last, entropy = {}, torch.zeros((), device=model.device)
    steps: list[list[Tensor]] = [[] for _ in prompts]
    while frontier.live:
        log_probs = tempered(frontier.log_probs(), temperature or 1)
        # A diverged model still has to give ids, so that the loop can say what went wrong.
        chances = log_probs.exp().nan_to_num(1)
        if temperature:
            ids = torch.multinomial(chances, 1, generator=generator)
        else:
            ids = chances.argmax(-1, keepdim=True)
        entropy += torch.special.entr(chances).sum()
        grown = frontier.extend(range(len(ids)), ids[:, 0])
        for hypothesis, log_prob in zip(grown, log_probs.gather(1, ids), strict=True):
            last[hypothesis.prompt] = hypothesis
            steps[hypothesis.prompt].append(log_prob)
        frontier.advance(grown)
    answers = [last[index] for index in range(len(prompts))]
    first = [tokenizer.bos] if bos else []
    starts = [[*first, *answer.prompt_ids] for answer in answers]
    texts = [[*start, *answer.ids] for start, answer in zip(starts, answers, strict=True)]
    batch = lmloom.Batch.from_rows(texts, [*map(len, starts)]).to(model.device)
    return Rollouts(
        batch=batch,
        log_probs=spread(batch, torch.cat([log_prob for own in steps for log_prob in own])),
        entropy=entropy,
        prompts=[*map(tokenizer.decode, prompts)],
        answers=[answer.spelled().decode(errors="replace") for answer in answers],
        ended=sum(answer.finish == "eos" for answer in answers),
        temperature=temperature or 1,
    )
