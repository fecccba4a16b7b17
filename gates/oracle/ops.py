"""The model's ops, written plainly. Give them float64 tensors.

Shapes: R rows, T cached rows, H heads, D a head's width, C channels, E experts, B blocks of keys, K of either used.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tapgate.model.spec import Ngram, Spec

Update = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]  # as `delta_step`


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Normalise the last axis by its root mean square. `gain` already holds the checkpoint's +1."""
    return x * gain / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def l2_norm(x: Tensor, eps: float) -> Tensor:
    return x / (x.square().sum(-1, keepdim=True) + eps).sqrt()


def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def softplus(x: Tensor) -> Tensor:
    return torch.logaddexp(x, torch.zeros_like(x))


def signed_root(x: Tensor) -> Tensor:
    return x.sign() * x.abs().clamp(min=1e-6).sqrt()


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def conv(window: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Causal depthwise conv of x [R, C] by weight [C, width], after window [width - 1, C], oldest first."""
    return (torch.cat([window, x]).unfold(0, weight.shape[1], 1) * weight).sum(-1)


def dilated(weight: Tensor, dilation: int) -> Tensor:
    """A conv's weight [C, width] with its taps `dilation` rows apart, and zeros between."""
    return torch.nn.functional.pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]


def tile_heads(x: Tensor, value_heads: int) -> Tensor:
    """Give each value head its key head, h mod key heads: [R, key heads, D] -> [R, value heads, D]."""
    return x.repeat(1, value_heads // x.shape[1], 1)


def group_heads(x: Tensor, value_heads: int) -> Tensor:
    """The same in a checkpoint's order, where value head h has key head h div group."""
    return x.repeat_interleave(value_heads // x.shape[1], 1)


def delta_step(state: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """One token's update of state [H, v, k], from k and v [H, D] and decay and beta [H]."""
    state = state * decay[:, None, None]
    miss = v[:, :, None] - state @ k[:, :, None]
    return torch.addcmul(state, beta[:, None, None] * miss, k[:, None, :])


def delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, update: Update = delta_step
) -> tuple[Tensor, Tensor]:
    """The gated delta rule: the output [R, H, D] and the state after the last row.

    q and k are [R, key heads, D], v is [R, H, D], gate (the log of the decay) and beta are [R, H].
    """
    q, k = tile_heads(q, v.shape[1]), tile_heads(k, v.shape[1])
    outputs = []
    for row in range(len(v)):
        state = update(state, k[row], v[row], gate[row].exp(), beta[row])
        outputs.append((state @ q[row, :, :, None])[..., 0])
    return torch.stack(outputs) / math.sqrt(q.shape[-1]), state


def rope_angles(positions: Tensor, spec: Spec) -> tuple[Tensor, float]:
    """The angles [R, rope_dims / 2], and the factor on their cos and sin."""
    pairs = torch.arange(spec.rope_dims // 2, dtype=torch.float64, device=positions.device)
    frequencies = spec.rope_base ** (-2 * pairs / spec.rope_dims) / spec.rope_linear_factor
    factor = spec.rope_attn_factor
    if yarn := spec.yarn:

        def pair_with_cycles(cycles: float) -> float:
            periods = yarn.original_context / (2 * math.pi * cycles)
            return spec.rope_dims * math.log(periods) / (2 * math.log(spec.rope_base))

        low = max(0, math.floor(pair_with_cycles(yarn.beta_fast)))
        high = min(spec.rope_dims - 1, math.ceil(pair_with_cycles(yarn.beta_slow)))
        stretched = ((pairs - low) / max(0.001, high - low)).clamp(0, 1)
        frequencies = frequencies * (1 - stretched + stretched / yarn.factor)
        factor *= 1 + 0.1 * math.log(yarn.factor)
    return positions.double()[:, None] * frequencies, factor


def rope(x: Tensor, positions: Tensor, spec: Spec) -> Tensor:
    """Rotate the first `rope_dims` channels of x [R, H, D], pairing i with i + rope_dims / 2."""
    angles, factor = rope_angles(positions, spec)
    cos, sin = factor * angles.cos()[:, None], factor * angles.sin()[:, None]
    half = spec.rope_dims // 2
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], -1)


def hide_future(scores: Tensor, visible: Tensor | None = None) -> Tensor:
    """Mask scores [..., R, T], whose R rows are the last of the T. Sparse attention also masks all but `visible`."""
    rows, cached = scores.shape[-2:]
    future = torch.ones(rows, cached, dtype=torch.bool, device=scores.device).triu(cached - rows + 1)
    return scores.masked_fill(future if visible is None else future | ~visible, -math.inf)


def attention(q: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor | None = None) -> Tensor:
    """Causal attention of q [R, H, D], the last R of the T rows in keys and values [T, KV heads, D].

    Query head h uses KV head h div group.
    """
    return weighted_values(attention_weights(q, keys, scale, visible), values)


def attention_weights(q: Tensor, keys: Tensor, scale: float, visible: Tensor | None = None) -> Tensor:
    """[KV heads, group, R, T]."""
    grouped = q.unflatten(1, (keys.shape[1], -1))
    return hide_future(scale * torch.einsum("rkgd,tkd->kgrt", grouped, keys), visible).softmax(-1)


def weighted_values(weights: Tensor, values: Tensor) -> Tensor:
    return torch.einsum("kgrt,tkd->rkgd", weights, values).flatten(1, 2)


def top_k(scores: Tensor, k: int) -> Tensor:
    """The k best of each row, best first. A tie goes to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def routing_weights(probs: Tensor, chosen: Tensor) -> Tensor:
    """The probabilities [R, E] of the chosen experts [R, K], renormalised."""
    weights = probs.gather(-1, chosen)
    return weights / weights.sum(-1, keepdim=True)


def block_scores(q: Tensor, keys: Tensor) -> Tensor:
    """The indexer's scores [R, B], from q [R, H, D] and a key for each block [B, D]."""
    return (q @ keys.T).relu().sum(1) / math.sqrt(q.shape[-1])


def hide_unseen(scores: Tensor, seen: Tensor) -> Tensor:
    """Mask scores [R, B] from each row's count of whole blocks on."""
    return scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) >= seen[:, None], -math.inf)


def best_blocks(scores: Tensor, used: int) -> Tensor:
    """[R, K], with -1 in the places that no block fills."""
    scores = torch.nn.functional.pad(scores, (0, used), value=-math.inf)
    best = top_k(scores, used)
    return best.where(scores.gather(1, best) > -math.inf, -1)


def is_chosen(chosen: Tensor, blocks: int) -> Tensor:
    """[R, B] from [R, K], in which any number that is no block's is padding."""
    places = chosen.where((chosen >= 0) & (chosen < blocks), blocks)
    return chosen.new_zeros(len(chosen), blocks + 1, dtype=torch.bool).scatter(1, places, True)[:, :blocks]


def ngram_windows(tokens: Tensor, ngram: Ngram) -> Tensor:
    """Each token with those before it, newest first: [tokens, size]. EOS stands for all that lies before an EOS."""
    windows = torch.nn.functional.pad(tokens, (ngram.size - 1, 0), value=ngram.eos).unfold(0, ngram.size, 1).flip(1)
    before = windows[:, 1:]
    return torch.cat([windows[:, :1], before.masked_fill((before == ngram.eos).cumsum(1) > 0, ngram.eos)], 1)


def ngram_rows(windows: Tensor, ngram: Ngram) -> Tensor:
    """Each head's row of the table [R, heads]. A head hashes the last 2 tokens, or the last 3, in 64 bits."""
    terms = windows.numpy().astype(np.uint64) * np.array(ngram.multipliers, np.uint64)
    hashes = np.bitwise_xor.accumulate(terms, 1)[:, 1:].repeat(ngram.heads_per_size, 1)
    return torch.from_numpy((hashes % np.array(ngram.moduli, np.uint64)).astype(np.int64) + ngram.offsets)
