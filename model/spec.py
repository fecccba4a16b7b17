"""A model's dimensions, as its header gives them."""

from dataclasses import dataclass
from typing import Literal

from tapgate.model.conventions import UNDECLARED, Conventions


@dataclass(frozen=True)
class Yarn:
    """YaRN context scaling."""

    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0


@dataclass(frozen=True)
class Streams:
    """Hyper-connections: several residual streams, which a gate of low rank mixes before each block."""

    count: int
    rank: int


@dataclass(frozen=True)
class Indexer:
    """What chooses the blocks of keys that a row attends to. It has one key head."""

    heads: int
    dim: int
    budget: int  # keys in the chosen blocks, besides the incomplete tail


@dataclass(frozen=True)
class Ngram:
    """An embedding of the last few tokens. Each head hashes them to one row of a table."""

    layer: int  # it is added to the streams before this layer
    multipliers: tuple[int, ...]  # 64 bits each; the newest token's first
    offsets: tuple[int, ...]  # each head's first row; the heads of 2 tokens come first, then those of 3
    moduli: tuple[int, ...]  # each head's number of rows
    dim: int  # of a row
    conv_width: int  # taps, which are `size` positions apart
    eos: int  # cuts the window, and fills it before the first token

    @property
    def size(self) -> int:
        """Tokens in the longest n-gram."""
        return len(self.multipliers)

    @property
    def heads(self) -> int:
        return len(self.moduli)

    @property
    def heads_per_size(self) -> int:
        return self.heads // (self.size - 1)

    @property
    def width(self) -> int:
        """Of every head's row together."""
        return self.heads * self.dim

    @property
    def rows(self) -> int:
        """Of the table, without any padding."""
        return max(map(sum, zip(self.offsets, self.moduli, strict=True)))


@dataclass(frozen=True)
class Spec:
    """Everything about a model that is not a weight."""

    architecture: str
    width: int
    vocab: int
    context: int
    eps: float
    recurrent: tuple[bool, ...]  # for each trunk layer: Gated DeltaNet, or else attention
    has_draft: bool  # a NextN layer is declared and its tensors are there

    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    rope_dims: int
    rope_base: float
    rope_linear_factor: float  # positions are divided by it; 1 unless the scaling type is linear
    rope_attn_factor: float  # multiplies cos and sin, besides YaRN's own factor
    yarn: Yarn | None

    key_heads: int
    value_heads: int
    delta_dim: int  # of a key head and of a value head
    conv_width: int

    experts: int  # 0 in a dense model
    experts_used: int
    expert_width: int
    expert_scale: float  # multiplies the renormalised routing weights
    ffn_width: int  # of the shared expert, or of the dense FFN

    grouped_value_heads: bool = False  # value head h reads key head h div their ratio, not h mod the key heads
    delta_gate: Literal["silu", "sigmoid"] = "silu"  # of a delta layer's output
    streams: Streams | None = None
    indexer: Indexer | None = None
    key_blocks: tuple[int, ...] = ()  # for each trunk layer, see `key_block`
    draft_key_block: int = 0
    ngram: Ngram | None = None
    conventions: Conventions = UNDECLARED  # no file says: the engine under test declares them

    @property
    def layers(self) -> int:
        """Trunk layers. This is also the draft's block index."""
        return len(self.recurrent)

    @property
    def stream_count(self) -> int:
        return self.streams.count if self.streams else 1

    @property
    def residual_width(self) -> int:
        """Of all the residual streams together."""
        return self.width * self.stream_count

    @property
    def has_conventions(self) -> bool:
        """Whether its reference implementations disagree, so that `conventions` matters."""
        return self.streams is not None

    def key_block(self, layer: int) -> int:
        """Keys in each block that the indexer scores in a trunk layer or the draft. 0 if attention there is dense."""
        return (*self.key_blocks, self.draft_key_block)[layer] if self.indexer else 0

    @property
    def conv_channels(self) -> int:
        """Width of a delta layer's q, k and v together."""
        return (2 * self.key_heads + self.value_heads) * self.delta_dim
