"""How wide a model's taps are, and how tensor parallelism divides them between ranks."""

from typing import NamedTuple, Protocol

from tapgate.refsets.source import STATES, WINDOWS, stem_of


class Dimensions(Protocol):
    """What this package needs to know of a model."""

    @property
    def width(self) -> int: ...
    @property
    def residual_width(self) -> int: ...
    @property
    def vocab(self) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def recurrent(self) -> tuple[bool, ...]: ...
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def key_heads(self) -> int: ...
    @property
    def value_heads(self) -> int: ...
    @property
    def grouped_value_heads(self) -> bool: ...
    @property
    def delta_dim(self) -> int: ...
    @property
    def conv_width(self) -> int: ...
    @property
    def conv_channels(self) -> int: ...
    @property
    def ffn_width(self) -> int: ...


MIXED = ("linear_attn_qkv_mixed", "conv_output_raw", "conv_output_silu", *WINDOWS)  # q, k, then v
PER_VALUE_HEAD = ("beta", "alpha", "beta_sigmoid", "a_softplus", "gate")
PER_VALUE_CHANNEL = ("z", "attn_output", "final_output")
PER_KEY_CHANNEL = ("q_conv_predelta", "k_conv_predelta")

_QUERIES = ("Qcur_normed", "Qcur", "attn_pregate", "gate_sigmoid", "attn_gated")
_KEYS_AND_VALUES = ("Kcur_proj", "Kcur_normed", "Kcur", "Vcur")


class HeadGroup(NamedTuple):
    """Heads that lie side by side in a row."""

    heads: int
    size: int

    def width(self, ranks: int = 1) -> int:
        """One rank's share. With more ranks than heads, each head is repeated on neighbouring ranks."""
        return max(self.heads // ranks, 1) * self.size


def in_delta_layer(name: str, spec: Dimensions) -> bool:
    layer = name.partition("-")[2]
    return layer in map(str, range(spec.layers)) and spec.recurrent[int(layer)]


def segments(name: str, spec: Dimensions) -> list[HeadGroup]:
    """The parts of a row that are each divided between ranks. A tap that every rank has whole has none."""
    stem = stem_of(name).removeprefix("mtp_")
    keys, values = HeadGroup(spec.key_heads, spec.delta_dim), HeadGroup(spec.value_heads, spec.delta_dim)
    table: dict[tuple[str, ...], list[HeadGroup]] = {
        ("ffn_gate", "ffn_up", "ffn_swiglu"): [HeadGroup(spec.ffn_width, 1)]
    }
    if in_delta_layer(name, spec):
        table |= {
            MIXED: [keys, keys, values],
            PER_KEY_CHANNEL: [keys],
            PER_VALUE_CHANNEL: [values],
            PER_VALUE_HEAD: [HeadGroup(spec.value_heads, 1)],
            STATES: [HeadGroup(spec.value_heads, spec.delta_dim**2)],
        }
    else:
        table |= {
            ("Qcur_full",): [HeadGroup(spec.heads, 2 * spec.head_dim)],
            _QUERIES: [HeadGroup(spec.heads, spec.head_dim)],
            _KEYS_AND_VALUES: [HeadGroup(spec.kv_heads, spec.head_dim)],
        }
    return next((found for stems, found in table.items() if stem in stems), [])


def row_width(name: str, spec: Dimensions, ranks: int = 1) -> int:
    """The values in one rank's row of a tap that has segments."""
    return sum(segment.width(ranks) for segment in segments(name, spec))
