"""RoPE's frequencies and magnitude, with linear or YaRN scaling."""

import math

from tapgate.model.spec import Spec, Yarn


def _share_kept(spec: Spec, yarn: Yarn, pair: int) -> float:
    """How much of its own frequency a pair keeps: all with many cycles in the original context, none with few."""

    def pair_with_cycles(cycles: float) -> float:
        return spec.rope_dims * math.log(yarn.original_context / (cycles * math.tau)) / (2 * math.log(spec.rope_base))

    first = max(math.floor(pair_with_cycles(yarn.beta_fast)), 0)
    last = min(math.ceil(pair_with_cycles(yarn.beta_slow)), spec.rope_dims - 1)
    return 1 - min(max((pair - first) / max(last - first, 1e-3), 0), 1)


def inv_freq_cycles(spec: Spec) -> list[float]:
    """Each pair's rotation for one position, in cycles."""
    result = []
    for pair in range(spec.rope_dims // 2):
        scaling = 1 / spec.rope_linear_factor
        if spec.yarn:
            kept = _share_kept(spec, spec.yarn, pair)
            scaling = kept + (1 - kept) / spec.yarn.factor
        result.append(spec.rope_base ** (-2 * pair / spec.rope_dims) * scaling / math.tau)
    return result


def magnitude(spec: Spec) -> float:
    stretched = spec.yarn is not None and spec.yarn.factor > 1
    return spec.rope_attn_factor * (1 + 0.1 * math.log(spec.yarn.factor) if spec.yarn and stretched else 1.0)
