"""A small bf16 engine with the modules of vLLM or of SGLang: fused projections, a residual kept apart, grouped value
heads, packed requests, a prefix cache, rollback and tensor parallelism. It shares no code with tapgate."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import gguf
import torch
import torch.nn.functional as F

_RANDOM = random.Random(0)
TEXT = {request: _RANDOM.choices(range(1, 200), k=40) for request in "abc"}
TEXT["c"][:17] = TEXT["a"][:17]


@dataclass
class Rows:
    """One request's rows in a pass."""

    request: str
    start: int
    count: int
    accepted: int | None = None  # of a verify pass. The rows after these are wrong guesses
    prefix_of: str | None = None

    @property
    def kept(self):
        return self.accepted or self.count

    @property
    def tokens(self):
        return TEXT[self.request][self.start : self.start + self.kept] + [7] * (self.count - self.kept)


@dataclass
class ForwardBatch:
    rows: list
    input_ids: torch.Tensor
    positions: torch.Tensor
    seq_lens: torch.Tensor
    req_pool_indices: torch.Tensor
    rids: list
    logits_of: list
    hidden: torch.Tensor | None = None


@dataclass
class LogitsProcessorOutput:
    next_token_logits: torch.Tensor


PASSES = [  # each with its rows of padding
    ([Rows("a", 0, 20), Rows("b", 0, 6)], 0),
    ([Rows("b", 6, 4)], 0),
    ([Rows("a", 20, 1), Rows("b", 10, 1)], 2),
    ([Rows("c", 16, 12, prefix_of="a")], 0),
    ([Rows("a", 21, 3, 1), Rows("b", 11, 3, 3), Rows("c", 28, 3, 2)], 0),
    ([Rows("a", 22, 3, 3), Rows("c", 30, 3, 3)], 0),
]


def batch_of(rows, tokens, padding=0, logits_of=None):
    ends = torch.tensor([r.count for r in rows]).cumsum(0).tolist()
    return ForwardBatch(
        rows,
        torch.tensor(tokens + [0] * padding),
        torch.tensor([r.start + i for r in rows for i in range(r.count)] + [0] * padding),
        torch.tensor([r.start if r.accepted else r.start + r.count for r in rows]),
        torch.tensor([ord(r.request) for r in rows]),
        [r.request for r in rows],
        logits_of or (list(range(ends[-1])) if rows[0].accepted else [end - 1 for end in ends]),
    )


class Module(torch.nn.Module):
    """`function` is its forward. One with children takes itself first."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs) if self._modules else self.function(*args, **kwargs)


class Rank:
    """One tensor-parallel rank. `trunk` and `draft` are its models."""

    def __init__(self, flavour, spec, weights, index, size, reduce, bypass):
        self.sglang, self.spec, self.weights, self.bypass = flavour == "sglang", spec, weights, bypass
        self.index, self.size, self.reduce = index, size, reduce
        self.caches, self.batch, self.normed = {}, None, None
        self.embedding = Module(lambda ids: weights["token_embd.weight"][ids].bfloat16())
        self.trunk, self.draft = self.model(draft=False), self.model(draft=True)

    def step(self, rows, padding, draft):
        """A trunk pass and, with `draft`, the draft forward over it and one chained proposal."""
        for r in (r for r in rows if r.prefix_of):
            self.caches |= {(n, r.request): list(c) for (n, owner), c in self.caches.items() if owner == r.prefix_of}
        hidden = self.run(self.trunk, batch_of(rows, [token for r in rows for token in r.tokens], padding))
        if draft:
            last = [sum(r.count for r in rows[:i]) + r.kept - 1 for i, r in enumerate(rows)]
            shifted = [token for r in rows for token in TEXT[r.request][r.start + 1 : r.start + 1 + r.count]]
            hidden = self.run(self.draft, batch_of(rows, shifted, padding, last), hidden)
            chained = [Rows(r.request, r.start + r.kept, 1, 1) for r in rows]
            self.run(self.draft, batch_of(chained, [9] * len(rows)), hidden[last])

    def run(self, model, batch, hidden=None):
        self.batch, batch.hidden = batch, hidden
        model.forward(batch.input_ids, batch.positions, batch)
        return self.normed

    def share(self, weight, axis=0):
        return weight.chunk(self.size, axis)[self.index]

    def linear(self, weight, reduced=False):
        weight = weight.bfloat16().float()

        def forward(x):
            product = (x.float() @ weight.T).bfloat16()
            return self.reduce(product) if reduced and not self.sglang else product, None

        return Module(forward)

    def owed(self, x):
        """SGLang reduces between modules, and vLLM inside them."""
        return self.reduce(x) if self.sglang else x

    def norm(self, gain):
        def forward(x, residual=None):
            total = x if residual is None else x + residual
            normed = (F.rms_norm(total.float(), total.shape[-1:], eps=self.spec.eps) * gain).bfloat16()
            return normed if residual is None else (normed, total)

        return Module(forward)

    def by_row(self, layer, advance, *inputs):
        """Call `advance(cache, *row)` on each row in order. A cache has an entry for each position."""
        out, row = [], 0
        for r in self.batch.rows:
            cache = self.caches.setdefault((layer, r.request), [])
            del cache[r.start :]
            out += [advance(cache, *(x[row + i].float() for x in inputs)) for i in range(r.count)]
            row += r.count
        return torch.stack(out + [out[0] * torch.nan] * (len(inputs[0]) - row)).bfloat16()

    def delta(self, layer, w):
        spec, dim = self.spec, self.spec.delta_dim
        keys, values = spec.key_heads // self.size, spec.value_heads // self.size

        def by_value_head(weight):
            tiled = weight.reshape(-1, spec.key_heads, weight.numel() // spec.value_heads)
            return self.share(tiled.transpose(0, 1).reshape(weight.shape))

        def mixed(weight):
            q, k, v = weight.split([spec.key_heads * dim] * 2 + [spec.value_heads * dim])
            return torch.cat([self.share(q), self.share(k), by_value_head(v)])

        conv, decay, bias = mixed(w("ssm_conv1d")), by_value_head(w("ssm_a", "")), by_value_head(w("ssm_dt", ".bias"))

        def advance(cache, qkv, a, b):
            window = torch.stack([qkv * 0] * 3 + [entry[0] for entry in cache[-3:]] + [qkv])[-4:]
            q, k, v = F.silu((window.T * conv).sum(1)).view(-1, dim).split([keys, keys, values])
            q, k = (x * (x.square().sum(1, True) + spec.eps).rsqrt() for x in (q, k))
            q, k = (x.repeat_interleave(values // keys, 0)[:, :, None] for x in (q, k))
            state = cache[-1][1] if cache else torch.zeros(values, dim, dim)
            state = state * (F.softplus(a + bias) * decay).exp()[:, None, None]
            state = state + b.sigmoid()[:, None, None] * (v[:, :, None] - state @ k) * k.mT
            cache.append((qkv, state))
            return (state @ q)[..., 0] / dim**0.5

        def recurrence(_batch, mixed_qkv, a, b):
            if not isinstance(mixed_qkv, tuple):
                return self.by_row(layer, advance, mixed_qkv, a, b)[None]
            qkv, z = mixed_qkv[0].split([len(conv), values * dim], 1)
            return self.by_row(layer, advance, qkv, a[:, values:], b[:, :values])[None], z

        def forward(m, x):
            qkvz, ba = ((p.function if self.bypass else p)(x)[0] for p in (m.in_proj_qkvz, m.in_proj_ba))
            (qkv, z), (b, a) = qkvz.split([len(conv), values * dim], 1), ba.chunk(2, 1)
            if self.sglang and self.batch.rows[0].count == 1:
                out, z = m.attn(self.batch, mixed_qkv=(qkvz, ba), a=ba, b=ba)
            else:
                out = (m.attn if self.sglang else recurrence)(self.batch, mixed_qkv=qkv, a=a, b=b)
            return m.out_proj(m.norm(out.reshape(-1, dim), z.reshape(-1, dim)).view(len(x), -1))[0]

        return Module(
            forward,
            in_proj_qkvz=self.linear(torch.cat([mixed(w("attn_qkv")), by_value_head(w("attn_gate"))])),
            in_proj_ba=self.linear(torch.cat([by_value_head(w("ssm_beta")), by_value_head(w("ssm_alpha"))])),
            norm=Module(lambda x, z: self.norm(w("ssm_norm")).function(x) * F.silu(z)),
            out_proj=self.linear(by_value_head(w("ssm_out").T).T, reduced=True),
            **({"attn": Module(recurrence)} if self.sglang else {}),
        )

    def attention(self, layer, w):
        """The attention's forward, and its modules."""
        spec, dim, half = self.spec, self.spec.head_dim, self.spec.rope_dims // 2
        parts = [self.share(w(f"attn_{name}")) for name in "qkv"]

        def rotated(x):
            angle = self.batch.positions[:, None, None] * spec.rope_base ** (-torch.arange(half) / half)
            a, b, rest = x.float().split([half, half, dim - 2 * half], -1)
            cos, sin = angle.cos(), angle.sin()
            return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1).flatten(1).bfloat16()

        def advance(cache, q, k, v):
            cache.append(torch.stack([k, v]).view(2, -1, dim))
            keys, values = torch.stack(cache, 2)
            return F.scaled_dot_product_attention(q.view(-1, 1, dim), keys, values, enable_gqa=True).flatten()

        def forward(m, x):
            q_gate, k, v = m.qkv_proj(x)[0].split([len(part) for part in parts], 1)
            q, gate = q_gate.view(len(x), -1, 2, dim).unbind(2)
            out = m.attn(rotated(m.q_norm(q)), rotated(m.k_norm(k.view(len(x), -1, dim))), v)
            return m.o_proj(out * gate.flatten(1).sigmoid())[0]

        return forward, {
            "qkv_proj": self.linear(torch.cat(parts)),
            "q_norm": self.norm(w("attn_q_norm")),
            "k_norm": self.norm(w("attn_k_norm")),
            "attn": Module(lambda q, k, v: self.by_row(layer, advance, q, k, v)),
            "o_proj": self.linear(self.share(w("attn_output"), 1), reduced=True),
        }

    def moe(self, w):
        gate, up, down = (self.share(w(f"ffn_{name}_exps"), 1 + (name == "down")) for name in ("gate", "up", "down"))

        def choose(logits):
            top = logits.float().nan_to_num().topk(self.spec.experts_used)
            return top.values.softmax(-1), top.indices.int(), logits

        def forward(m, x):
            weights, chosen, _ = (m.topk if self.sglang else choose)(m.gate(x)[0])
            column = x.float()[:, None, :, None]
            experts = (down[chosen] @ (F.silu(gate[chosen] @ column) * (up[chosen] @ column)))[..., 0]
            shared = m.shared_expert(x) * m.shared_expert_gate(x)[0].sigmoid()
            total = (experts * weights[..., None]).sum(1).bfloat16() + shared
            return total if self.sglang else self.reduce(total)

        shared_expert = Module(
            lambda m, x: m.down_proj(m.act_fn(m.gate_up_proj(x)[0]))[0],
            gate_up_proj=self.linear(torch.cat([self.share(w(f"ffn_{name}_shexp")) for name in ("gate", "up")])),
            act_fn=Module(lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]),
            down_proj=self.linear(self.share(w("ffn_down_shexp"), 1)),
        )
        return Module(
            forward,
            gate=self.linear(w("ffn_gate_inp")),
            shared_expert=shared_expert,
            shared_expert_gate=self.linear(w("ffn_gate_inp_shexp").view(1, -1)),
            **({"topk": Module(choose)} if self.sglang else {}),
        )

    def layer(self, index):
        def w(name, suffix=".weight"):
            return self.weights[f"blk.{index}.{name}{suffix}"]

        if index < self.spec.layers and self.spec.recurrent[index]:
            mix, mixer = lambda m, x: m.linear_attn(x), {"linear_attn": self.delta(index, w)}
        else:
            mix, mixer = self.attention(index, w)
            if not self.sglang:
                mix, mixer = lambda m, x: m.self_attn(x), {"self_attn": Module(mix, **mixer)}

        def forward(m, positions, hidden_states, residual):
            x = hidden_states
            x, residual = (m.input_layernorm(x), x) if residual is None else m.input_layernorm(x, residual)
            x, residual = m.post_attention_layernorm(self.owed(mix(m, x)), residual)
            return self.owed(m.mlp(x)), residual

        before, after = self.norm(w("attn_norm")), self.norm(w("post_attention_norm"))
        return Module(forward, input_layernorm=before, post_attention_layernorm=after, mlp=self.moe(w), **mixer)

    def model(self, draft):
        nextn = {name.split(".")[3]: weight for name, weight in self.weights.items() if ".nextn." in name}
        inputs = {
            "pre_fc_norm_embedding": self.norm(nextn["enorm"]),
            "pre_fc_norm_hidden": self.norm(nextn["hnorm"]),
            "fc": self.linear(nextn["eh_proj"]),
        }
        head = self.linear(self.weights["output.weight"]).function

        def body(m, ids, positions, batch):
            x, residual = m.embed_tokens(ids), None
            if draft:
                normed = inputs["pre_fc_norm_embedding"](x), inputs["pre_fc_norm_hidden"](batch.hidden)
                x = inputs["fc"](torch.cat(normed, 1))[0]
            for layer in m.layers:
                x, residual = layer(positions=positions, hidden_states=x, residual=residual)
            self.normed = m.norm(x, residual)[0]
            return self.normed

        def logits(_head, rows):
            return LogitsProcessorOutput(head(rows)[0].float()) if self.sglang else head(rows)[0]

        inner = Module(
            body,
            embed_tokens=self.embedding,
            layers=torch.nn.ModuleList(map(self.layer, [self.spec.layers] if draft else range(self.spec.layers))),
            norm=self.norm(nextn["shared_head_norm"] if draft else self.weights["output_norm.weight"]),
            **(inputs if draft and not self.sglang else {}),
        )
        return Module(
            lambda m, ids, positions, batch: m.logits_processor(None, m.model(ids, positions, batch)[batch.logits_of]),
            model=inner,
            logits_processor=Module(logits),
            **(inputs if draft and self.sglang else {}),
        )


def serve(model, flavour, work, ranks=1, bypass=False):
    """Call `work(rank)` for each rank, in threads that meet at every all-reduce."""
    stored = gguf.GGUFReader(model.path).tensors
    weights = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in stored}
    barrier, partials = threading.Barrier(ranks), {}

    def one_rank(index):
        def reduce(partial):
            partials[index] = partial
            barrier.wait()
            total = sum(partials[rank].float() for rank in range(ranks)).bfloat16()
            barrier.wait()
            return total

        try:
            work(Rank(flavour, model.spec, weights, index, ranks, reduce, bypass))
        except threading.BrokenBarrierError:
            pass  # another rank has the cause
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(one_rank, range(ranks)))


def inject_fault(rank, module):
    """On the last rank, the last eighth of a fused projection's channels come out 30% too large."""
    leaf = rank.trunk.get_submodule(module)
    right = leaf.function

    def faulty(x):
        product = right(x)[0]
        product[:, -product.shape[1] // 8 :] *= 1.3
        return product, None

    if rank.index == rank.size - 1:
        leaf.function = faulty
