"""The peer: the settings of PyTorch's word-language-model example, in plain PyTorch."""

import time

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, LAYERS, DROPOUT, BATCH, WINDOW, RATE, CLIP, EPOCHS = 200, 2, 0.2, 20, 35, 20.0, 0.25, 6


def seconds(text: str, steps: int) -> float:
    """The time of six epochs' training steps alone, from that of `steps` after a few to warm up."""
    torch.manual_seed(1)
    words = [word for line in text.splitlines() for word in [*line.split(), "\n"]]
    index = {word: number for number, word in enumerate(dict.fromkeys(words))}
    ids = torch.tensor([index[word] for word in words[: len(words) // BATCH * BATCH]])
    windows = ids.view(BATCH, -1).T.contiguous().unfold(0, WINDOW + 1, WINDOW).mT

    embedding, output = nn.Embedding(len(index), WIDTH), nn.Linear(WIDTH, len(index))
    output.weight = embedding.weight
    nn.init.uniform_(embedding.weight, -0.1, 0.1)
    lstm = nn.LSTM(WIDTH, WIDTH, LAYERS, dropout=DROPOUT)
    model, state = nn.ModuleList([embedding, lstm, output]), None

    clock = []
    for window in windows[: steps + 10]:
        model.zero_grad()
        hidden, state = lstm(F.dropout(embedding(window[:-1]), DROPOUT), state)
        state = tuple(part.detach() for part in state)
        logits = output(F.dropout(hidden, DROPOUT))
        F.cross_entropy(logits.flatten(0, 1), window[1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(parameter.grad, alpha=RATE)
        clock.append(time.perf_counter())
    return (clock[-1] - clock[9]) / (len(clock) - 10) * len(windows) * EPOCHS
