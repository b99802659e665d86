"""Equations 16 to 20 of the DeepSeek-V3 report (arXiv 2412.19437), and ST-MoE's z-loss, on real tokens alone."""

import torch


def balance(scores, ids):
    """Of one sequence: `scores` [T, N] and `ids` [T, K]."""
    (tokens, experts), top_k, total = scores.shape, ids.shape[1], 0
    for expert in range(experts):
        f = experts / (top_k * tokens) * int((ids == expert).sum())
        total = total + f * (scores[:, expert] / scores.sum(1)).mean()
    return total


def sequence_balance(scores, ids, mask):
    """Of a batch [B, S, ...]. With equal lengths this is the plain mean."""
    sequences = [(balance(s[m], i[m]), int(m.sum())) for s, i, m in zip(scores, ids, mask) if m.any()]
    return sum(loss * length for loss, length in sequences) / int(mask.sum())


def z(logits):
    return (logits.exp().sum(1).log() ** 2).mean()


def next_bias(bias, counts, rate):
    counts = counts.tolist()
    mean = sum(counts) / len(counts)
    return bias + torch.tensor([-rate if c > mean else rate if c < mean else 0 for c in counts], device=bias.device)


def ragged_mask(sequences, length, device):
    """The first sequence is whole, and the second all padding."""
    mask = torch.rand(sequences, length) < 0.7
    mask[0], mask[1:2] = True, False
    return mask.to(device)
