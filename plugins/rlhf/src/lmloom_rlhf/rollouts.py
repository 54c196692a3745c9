"""A model's own answers to some prompts, as a batch to train on."""

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_rlhf.policy import spread


@attrs.frozen(kw_only=True)
class Rollouts:
    """`log_probs` is [answers, time], as the batch is. `entropy` is summed over all tokens."""

    batch: lmloom.Batch
    log_probs: Tensor
    entropy: Tensor
    prompts: list[str]
    answers: list[str]
    ended: int


def prompts_of(model: lmloom.Network, batch: lmloom.Batch, room: int) -> list[list[int]]:
    """Each example's context, or each whole document, without BOS. A long one keeps its end."""
    examples = isinstance(model.spec.data, lmloom.ExampleData)
    stops = batch.prefix if examples and batch.prefix is not None else batch.real_mask.sum(1)
    ended = int(examples and model.spec.model.end_prompt)  # Sampling will add that EOS again.
    starts = batch.extras.get("start", torch.zeros_like(stops))
    rows = zip(batch.ids.tolist(), stops.tolist(), starts.tolist(), strict=True)
    prompts = [ids[1 : stop - ended] for ids, stop, start in rows if not start]
    return [prompt[max(len(prompt) - room, 0) :] for prompt in prompts[:: batch.group]]


def sample(
    model: lmloom.Network, prompts: list[list[int]], limit: int, generator: torch.Generator | None
) -> Rollouts:
    """From the model's whole distribution, with cached state."""
    frontier, tokenizer = lmloom.Frontier(model, prompts, limit), model.tokenizer
    last, entropy = {}, torch.zeros((), device=model.device)
    steps: list[list[Tensor]] = [[] for _ in prompts]
    while frontier.live:
        # A diverged model still has to give ids, so that the loop can say what went wrong.
        chances = (log_probs := frontier.log_probs()).exp().nan_to_num(1)
        ids = torch.multinomial(chances, 1, generator=generator)
        entropy += torch.special.entr(chances).sum()
        grown = frontier.extend(range(len(ids)), ids[:, 0].tolist())
        for hypothesis, log_prob in zip(grown, log_probs.gather(1, ids), strict=True):
            last[hypothesis.prompt] = hypothesis
            steps[hypothesis.prompt].append(log_prob)
        frontier.advance(grown)
    answers = [last[index] for index in range(len(prompts))]
    starts = [[tokenizer.bos, *model.spec.as_prompt(prompt)] for prompt in prompts]
    rows = [[*start, *answer.ids] for start, answer in zip(starts, answers, strict=True)]
    batch = lmloom.Batch.from_rows(rows, [*map(len, starts)]).to(model.device)
    return Rollouts(
        batch=batch,
        log_probs=spread(batch, torch.cat([each for own in steps for each in own])),
        entropy=entropy,
        prompts=[*map(tokenizer.decode, prompts)],
        answers=[answer.spelled().decode(errors="replace") for answer in answers],
        ended=sum(answer.finish == "eos" for answer in answers),
    )
