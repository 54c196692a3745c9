"""An induction head that needs no attention: it looks for the longest match in the text so far."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom

LENGTHS = (1, 2, 3, 5, 8)  # A match counts as the longest of these that it reaches.
LONGEST = LENGTHS[-1]

_DISTANCES = 6  # classes, which end at 4, 16, 64, 256 and 1,024 tokens, and never
_BLOCK = 64  # tokens whose matches are found together


class Copies(nn.Module):
    """vector = followers[what came after the match] * (1 + gains[kind] + trust) + marks[kind]

    The kind of a match is its length and the class of its distance. The trust is the token's own.
    """

    def __init__(self, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        width, symbols, kinds = blueprint.width, blueprint.vocab_size, len(LENGTHS) + 1
        self.followers, self.trust = _zeros(symbols, width), _zeros(symbols, 1)
        self.marks, self.gains = _zeros(kinds * _DISTANCES, width), _zeros(kinds * _DISTANCES, 1)
        self.bounds = nn.Buffer(4 ** torch.arange(1, _DISTANCES), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:  # [batch, time, look_back + 1], its own id last
        level, distance = longest_match(ids, self.followers.num_embeddings)
        follower = ids.gather(-1, (ids.shape[-1] - distance.clamp(min=1))[..., None])[..., 0]
        kind = level * _DISTANCES + (distance[..., None] > self.bounds).sum(-1)
        gain = (level > 0)[..., None] * (1 + self.gains(kind) + self.trust(ids[..., -1]))
        vectors: Tensor = self.followers(follower) * gain + self.marks(kind)
        return vectors


def _zeros(rows: int, width: int) -> nn.Embedding:
    table: nn.Embedding = nn.Embedding.from_pretrained(torch.zeros(rows, width), freeze=False)
    return table


def longest_match(ids: Tensor, symbols: int) -> tuple[Tensor, Tensor]:
    """Find the latest of the longest earlier matches of the text that ends at each token.

    Returns how many of `LENGTHS` it reaches, and how far back it ends. Both are 0 with no match.
    """
    reach = ids.shape[-1] - LONGEST
    is_one_text = ids.ndim == 3 and ids.shape[1] > 1 and ids.stride(1) == ids.stride(2)
    best = _by_blocks(ids, reach, symbols) if is_one_text else _by_comparing(ids, reach)
    level = best // reach
    return level, (reach - best % reach) * (level > 0)


# Both ways give each token the highest `level * reach + reach - distance` of any earlier place.


def _by_comparing(ids: Tensor, reach: int) -> Tensor:
    """For tokens that each have a text of their own, as in generation or in a packed row."""
    equal = ids[..., :-1].unfold(-1, reach, 1) == ids[..., -LONGEST:, None]
    runs = equal.flip(-2).cumprod(-2, dtype=torch.uint8)  # [..., length - 1, place]
    levels = runs[..., :3, :].sum(-2) + runs[..., 4::3, :].sum(-2)  # at `LENGTHS`
    return (levels * reach + torch.arange(reach, device=ids.device)).amax(-1)


def _by_blocks(ids: Tensor, reach: int, symbols: int) -> Tensor:
    """For rows of running text. The work for each earlier token is shared by a whole block."""
    time, size = ids.shape[1], min(ids.shape[1], _BLOCK)
    text = torch.cat([ids[:, 0, :-1], F.pad(ids[..., -1], (0, -time % size))], 1)
    blocks = text.unfold(1, reach + LONGEST - 1 + size, size).flatten(0, 1)
    names = _names(blocks, size + LONGEST - 1, symbols)
    own = torch.stack([name[:, -size:] for name in names])  # [length, block, place]
    places = torch.arange(reach + size, device=ids.device)

    latest = own.new_full((*own.shape[:2], size + LONGEST), -reach)
    for table, name in zip(latest, names, strict=True):
        _keep_last(table, name[:, :-size], places[:reach].expand(len(name), -1))
    ordered, order = own.sort(stable=True)
    twins = (order[..., :-1] + reach).where(ordered[..., 1:] == ordered[..., :-1], -reach)
    within = torch.empty_like(order).scatter_(-1, order, F.pad(twins, (1, 0), value=-reach))

    nearness = latest.gather(-1, own).maximum(within) - places[:size]
    levels = torch.arange(1, len(LENGTHS) + 1, device=ids.device)[:, None, None]
    best = ((levels * reach + nearness) * (nearness >= 0)).amax(0)
    return best.view(len(ids), -1)[:, :time]


def _names(text: Tensor, count: int, symbols: int) -> list[Tensor]:
    """Number the n-grams within the last `count` tokens of each row, and give all others 0.

    Each of `LENGTHS` is the sum of two shorter ones, so a pair of numbers names the longer n-gram.
    """
    numbers = torch.arange(1, count + 1, device=text.device).expand(len(text), -1)

    def named(keys: Tensor, size: int, length: int) -> Tensor:
        own = keys[:, length - 1 - count :], numbers[:, length - 1 :]
        return _keep_last(keys.new_zeros(len(keys), size), *own).gather(1, keys)

    names = {1: named(text, symbols, 1)}
    for head, length in itertools.pairwise(LENGTHS):
        tail = length - head
        pairs = torch.add(names[tail][:, head:], names[head][:, :-tail], alpha=count + 1)
        names[length] = named(pairs, (count + 1) ** 2, length)
    return [names[length][:, LONGEST - length :] for length in LENGTHS]


def _keep_last(table: Tensor, slots: Tensor, rising: Tensor) -> Tensor:
    """Write values into each row's slots. A CPU does so in order, and thus needs no comparing."""
    if table.is_cpu and not torch.compiler.is_compiling():
        return table.scatter_(1, slots, rising)
    return table.scatter_reduce_(1, slots, rising, "amax")
