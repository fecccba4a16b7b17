"""Train a tiny Qwen3.5-architecture model and its MTP block on the Python standard library.

The layers are transformers' own, and the folder written is a Hugging Face checkpoint
that llama.cpp's converter accepts.  Usage: train_tiny.py moe|dense OUT_DIR SECONDS
"""

import json
import math
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import nn
from transformers import PreTrainedTokenizerFast

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
VOCAB, WINDOW, DRAFT_DEPTH = 1024, 256, 2
ROPE = dict(
    rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True
)
COMMON: dict[str, Any] = dict(
    vocab_size=VOCAB,
    hidden_size=256,
    num_hidden_layers=4,
    head_dim=256,
    linear_num_key_heads=2,
    max_position_embeddings=262144,
    eos_token_id=0,
    rope_parameters=ROPE,
)


def build(kind: str) -> tuple[Any, type, type]:
    config: Any
    if kind == "moe":
        from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as moe

        config = moe.Qwen3_5MoeTextConfig(
            **COMMON,
            num_attention_heads=4,
            num_key_value_heads=2,
            linear_num_value_heads=4,
            num_experts=6,
            num_experts_per_tok=2,
            moe_intermediate_size=256,
            shared_expert_intermediate_size=256,
        )
        config._experts_implementation = "eager"
        return moe.Qwen3_5MoeForCausalLM(config), moe.Qwen3_5MoeDecoderLayer, moe.Qwen3_5MoeRMSNorm
    from transformers.models.qwen3_5 import modeling_qwen3_5 as dense

    config = dense.Qwen3_5TextConfig(
        **COMMON,
        num_attention_heads=3,
        num_key_value_heads=1,
        linear_num_value_heads=6,
        intermediate_size=512,
        tie_word_embeddings=True,
    )
    return dense.Qwen3_5ForCausalLM(config), dense.Qwen3_5DecoderLayer, dense.Qwen3_5RMSNorm


class DraftModule(nn.Module):
    """The `mtp.*` block, under the names that Qwen's checkpoints use."""

    def __init__(self, config: Any, layer: type, norm: type) -> None:
        super().__init__()
        width = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(width), norm(width)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([layer(config, config.layer_types.index("full_attention"))])
        self.norm = norm(width)
        for name, weight in self.named_parameters():
            if "norm" not in name:
                nn.init.normal_(weight, std=0.02)

    def forward(self, embedding: torch.Tensor, hidden: torch.Tensor, rope: tuple[torch.Tensor, ...]) -> torch.Tensor:
        pair = torch.cat([self.pre_fc_norm_embedding(embedding), self.pre_fc_norm_hidden(hidden)], -1)
        return self.norm(self.layers[0](self.fc(pair), position_embeddings=rope))


def corpus() -> tuple[Tokenizer, torch.Tensor]:
    root = Path(sysconfig.get_path("stdlib"))
    skip = {"site-packages", "dist-packages", "test", "encodings"}
    texts = [p.read_text(errors="ignore") for p in sorted(root.rglob("*.py")) if not skip & set(p.parts)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.train_from_iterator(
        texts,
        trainers.BpeTrainer(
            vocab_size=VOCAB,
            special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        ),
    )
    return tokenizer, torch.tensor([t for e in tokenizer.encode_batch(texts) for t in (*e.ids, 0)])


def main(kind: str, out: Path, seconds: float) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows = 64 if device == "cuda" else 1
    torch.manual_seed(35)
    torch.set_float32_matmul_precision("high")
    tokenizer, data = corpus()
    model, layer, norm = build(kind)
    draft = DraftModule(model.config, layer, norm)
    both = nn.ModuleDict({"target": model, "mtp": draft}).to(device)
    routed: list[torch.Tensor] = []
    for name, module in both.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(lambda m, x, _: routed.append(F.linear(x[0], m.weight).softmax(-1)))
    optimizer = torch.optim.AdamW(both.parameters(), betas=(0.9, 0.95), weight_decay=0.05)
    positions = torch.arange(WINDOW, device=device).expand(3, rows, -1)
    data, step, start = data.to(device), 0, time.monotonic()
    while (done := (time.monotonic() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, (step + 1) / 30) * (0.51 + 0.49 * math.cos(math.pi * done))
        first = torch.randint(len(data) - WINDOW - 8, (rows, 1), device=device)
        ids = data[first + torch.arange(WINDOW + DRAFT_DEPTH + 1, device=device)]
        routed.clear()
        hidden = model.model(ids[:, :WINDOW], use_cache=False).last_hidden_state
        rope, losses = model.model.rotary_emb(hidden, positions), []
        for depth in range(DRAFT_DEPTH + 1):
            if depth:
                hidden = draft(model.model.embed_tokens(ids[:, depth : depth + WINDOW]), hidden, rope)
            target = ids[:, depth + 1 : depth + 1 + WINDOW]
            losses.append(F.cross_entropy(model.lm_head(hidden).flatten(0, 1), target.flatten()))
        balance = sum(p.shape[-1] * p.flatten(0, -2).mean(0).square().sum() for p in routed)
        (losses[0] + 0.3 * sum(losses[1:]) + 0.02 * balance).backward()
        nn.utils.clip_grad_norm_(both.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
    print(kind, f"{len(data)} tokens, {step} steps, losses", [round(x.item(), 3) for x in losses])

    out.mkdir(parents=True, exist_ok=True)
    tensors = {**model.state_dict(), **{f"mtp.{k}": v for k, v in draft.state_dict().items()}}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    save_file(
        {k: v.bfloat16().cpu().contiguous() for k, v in tensors.items()},
        out / "model.safetensors",
        metadata={"format": "pt"},
    )
    config = model.config.to_diff_dict() | dict(
        architectures=[type(model).__name__], mtp_num_hidden_layers=1, dtype="bfloat16"
    )
    (out / "config.json").write_text(json.dumps(config, indent=1))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(out)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
