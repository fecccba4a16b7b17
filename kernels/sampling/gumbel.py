"""The order of tokens, and the noise that draws one.

A key is a score and a token in one int64. A larger key has the larger score or, at equal scores, the lower token.
No two keys of a row are equal, so every cut through a row is exact.
"""

import triton.language as tl

from tapgate.kernels.runtime.launch import inline

TOKEN_BITS = tl.constexpr(24)
TOKEN_MASK = tl.constexpr((1 << 24) - 1)
BOTTOM = tl.constexpr(-(1 << 56))  # under every key
TOP = tl.constexpr(1 << 56)  # over every key


@inline
def make_key(score: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # both zeros give 0
    return (ordered.to(tl.int64) << TOKEN_BITS) | (-token + TOKEN_MASK).to(tl.int64)


@inline
def key_score(key: tl.tensor) -> tl.tensor:
    ordered = (key >> TOKEN_BITS).to(tl.int32)
    size = tl.abs(ordered).to(tl.float32, bitcast=True)
    return tl.where(ordered < 0, -size, size)


@inline
def key_token(key: tl.tensor) -> tl.tensor:
    return (~key & TOKEN_MASK).to(tl.int32)


@inline
def splitmix(state: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Output number `index` of the SplitMix64 generator that starts from `state`."""
    z = state + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@inline
def noise_state(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """What a row's noise depends on. It knows nothing of slots, passes or the draft."""
    return splitmix(splitmix(seed.to(tl.uint64, bitcast=True), position * 0), position)


@inline
def gumbel(state: tl.tensor, token: tl.tensor) -> tl.tensor:
    """-log(-log(1 - u)). An unlikely token wins on a small u, where float32 is dense and a series keeps it so."""
    u = ((splitmix(state, token) >> 32).to(tl.uint32).to(tl.float32) + 0.5) * (1.0 / (1 << 32))
    series = u * (1.0 + u * (0.5 + u * (1.0 / 3.0 + u * 0.25)))
    return -tl.log(tl.where(u < 1.0 / 32.0, series, -tl.log(tl.maximum(1.0 - u, 1.0 / (1 << 24)))))
