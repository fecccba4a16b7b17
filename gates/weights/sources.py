"""Where each GGUF tensor comes from in a checkpoint, and what the converter does to it on the way."""

from dataclasses import dataclass, replace

import torch

from tapgate.gates.weights.checkpoint import Checkpoint
from tapgate.model.arch.qwen35 import split_name
from tapgate.model.spec import Spec

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Outside the layers. The first name that the checkpoint has is the source.
_OUTER = {
    "token_embd": (_EMBEDDING,),
    "output_norm": ("model.norm.weight",),
    "output": (_HEAD, _EMBEDDING),
    "nextn.eh_proj": ("mtp.fc.weight",),
    "nextn.enorm": ("mtp.pre_fc_norm_embedding.weight",),
    "nextn.hnorm": ("mtp.pre_fc_norm_hidden.weight",),
    "nextn.shared_head_norm": ("mtp.norm.weight", "model.norm.weight"),
    "nextn.embed_tokens": ("mtp.embed_tokens.weight", "mtp.layers.0.embed_tokens.weight", _EMBEDDING),
    "nextn.shared_head_head": ("mtp.lm_head.weight", "mtp.layers.0.shared_head.head.weight", _HEAD, _EMBEDDING),
}
_IN_LAYER = {
    "attn_norm": "input_layernorm.weight",
    "post_attention_norm": "post_attention_layernorm.weight",
    "attn_qkv": "linear_attn.in_proj_qkv.weight",
    "attn_gate": "linear_attn.in_proj_z.weight",
    "ssm_alpha": "linear_attn.in_proj_a.weight",
    "ssm_beta": "linear_attn.in_proj_b.weight",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d.weight",
    "ssm_norm": "linear_attn.norm.weight",
    "ssm_out": "linear_attn.out_proj.weight",
    "attn_q": "self_attn.q_proj.weight",
    "attn_k": "self_attn.k_proj.weight",
    "attn_v": "self_attn.v_proj.weight",
    "attn_q_norm": "self_attn.q_norm.weight",
    "attn_k_norm": "self_attn.k_norm.weight",
    "attn_output": "self_attn.o_proj.weight",
    "ffn_gate_inp": "mlp.gate.weight",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate.weight",
    **{f"ffn_{part}": f"mlp.{part}_proj.weight" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj.weight" for part in ("gate", "up", "down")},
}
_HALVES = {"gate": 0, "up": 1}


@dataclass(frozen=True, eq=False)
class Source:
    """How to make a tensor of `shape` from a checkpoint."""

    names: tuple[str, ...]  # one, or one for each expert
    shape: tuple[int, ...]
    half: int | None = None  # of each expert's rows, in a fused gate and up
    rows: torch.Tensor | None = None  # the checkpoint's row for each of ours, if they are reordered
    columns: torch.Tensor | None = None
    plus: float = 0.0
    negative_exp: bool = False
    through: torch.dtype = torch.float32

    @property
    def label(self) -> str:
        return self.names[0] + (f" and {len(self.names) - 1} more" if len(self.names) > 1 else "")

    def misfit(self, checkpoint: Checkpoint) -> str | None:
        """Why the checkpoint cannot supply this tensor."""
        shape = list(self.shape[1:] if self._by_expert else self.shape)
        if self.half is not None:
            shape[1] *= 2
        for name in self.names:
            saved = checkpoint.shapes.get(name)
            if saved is None:
                return f"the checkpoint has no {name}"
            if list(saved) not in (shape, [shape[0], 1, *shape[1:]]):  # a conv has a middle axis of 1
                return f"{name} is {list(saved)} in the checkpoint, and the file needs {shape}"
        return None

    @property
    def _by_expert(self) -> bool:
        return len(self.shape) == 3 and self.names[0].endswith(".weight")

    def _saved_rows(self, checkpoint: Checkpoint, expert: int, start: int, stop: int) -> torch.Tensor:
        if len(self.shape) == 1:
            return checkpoint.read(self.names[0])[None]
        if len(self.shape) == 2 or self._by_expert:
            return checkpoint.read(self.names[expert], slice(start, stop)).reshape(stop - start, -1)
        first = (self.half or 0) * self.shape[1]
        return checkpoint.read(self.names[0], expert, slice(first + start, first + stop))

    def read(self, checkpoint: Checkpoint, expert: int, start: int, stop: int, device: str) -> torch.Tensor:
        """Rows of one matrix as the converter should write them, in float32. A vector is one row."""
        if self.rows is None:
            values = self._saved_rows(checkpoint, expert, start, stop)
        else:
            rows = self.rows[start:stop]
            least = int(rows.min())
            values = self._saved_rows(checkpoint, expert, least, int(rows.max()) + 1)[rows - least]
        if self.columns is not None:
            values = values[:, self.columns]
        values = values.to(device).float()
        values = -values.double().exp().float() if self.negative_exp else values + self.plus
        return values.to(self.through).float()


def _tiled(spec: Spec, length: int, head_dim: int) -> torch.Tensor:
    """Positions on an axis that ends with value heads, which a checkpoint groups by key head and GGUF tiles."""
    start = length - spec.value_heads * head_dim
    heads = torch.arange(start, length).reshape(spec.key_heads, -1, head_dim)
    return torch.cat([torch.arange(start), heads.transpose(0, 1).flatten()])


def _experts(checkpoint: Checkpoint, prefix: str, part: str, shape: tuple[int, ...]) -> Source:
    if f"{prefix}.0.{part}_proj.weight" in checkpoint.shapes:
        return Source(tuple(f"{prefix}.{expert}.{part}_proj.weight" for expert in range(shape[0])), shape)
    return Source((f"{prefix}.{'down' if part == 'down' else 'gate_up'}_proj",), shape, half=_HALVES.get(part))


def source_of(name: str, shape: tuple[int, ...], spec: Spec, checkpoint: Checkpoint) -> Source:
    """The source of the canonical tensor `name`."""
    layer, role = split_name(name)
    prefix = "mtp.layers.0" if layer == spec.layers else f"model.layers.{layer}"
    if role.endswith("_exps"):
        return _experts(checkpoint, f"{prefix}.mlp.experts", role.split("_")[1], shape)
    choices = _OUTER.get(role) or (f"{prefix}.{_IN_LAYER[role]}",)
    source = Source((next((choice for choice in choices if choice in checkpoint.shapes), choices[0]),), shape)
    if role.endswith("norm") and role != "ssm_norm":
        return replace(source, plus=1.0)
    if role in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        return replace(source, rows=_tiled(spec, shape[0], spec.delta_dim))
    if role in ("ssm_alpha", "ssm_beta"):
        return replace(source, rows=_tiled(spec, shape[0], 1))
    if role in ("ssm_a", "ssm_dt"):
        return replace(source, columns=_tiled(spec, shape[0], 1), negative_exp=role == "ssm_a")
    if role == "ssm_out":
        return replace(source, columns=_tiled(spec, shape[1], spec.delta_dim))
    return source
