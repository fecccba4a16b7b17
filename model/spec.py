"""A model's dimensions, as its header gives them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Yarn:
    """YaRN context scaling."""

    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0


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

    @property
    def layers(self) -> int:
        """Trunk layers. This is also the draft's block index."""
        return len(self.recurrent)

    @property
    def conv_channels(self) -> int:
        """Width of a delta layer's q, k and v together."""
        return (2 * self.key_heads + self.value_heads) * self.delta_dim
