"""Faults in the kernels' source: GEMV, GEMM, attention's splits and cache, MoE and the quant decoders."""

from dataclasses import replace

from tapgate.gates import awkward
from tapgate.gates.mutants.gate_parts import FIRST_DECODE, FIRST_TRUNK_STEP, BitwisePart, TapsPart
from tapgate.gates.mutants.kernel_edit import edit_kernel
from tapgate.gates.mutants.models import AWKWARD
from tapgate.gates.mutants.mutant import Mutant
from tapgate.gates.taps import bitwise, suite
from tapgate.gates.taps.clauses import DECODE_BOUND

BOUNDARIES = TapsPart(suite.BOUNDARIES)
LAST_CELL = "cache_is_used_to_its_last_cell"

_ON_TWO_LAYERS = (
    Mutant(
        "gemv_drops_its_last_output", "GEMV leaves out the last output of its second matrix",
        "alpha-0", edit_kernel("project_kernel", "b_at < B_OUTPUTS", "b_at < B_OUTPUTS - 1"), FIRST_DECODE,
    ),
    Mutant(
        "gemv_skips_blocks", "a persistent GEMV program skips a block in each iteration",
        "few_programs_equal_many", edit_kernel("project_kernel", "block += programs", "block += programs + 1"),
        BitwisePart(bitwise.few_programs_equal_many),
    ),
    Mutant(
        "gemm_drops_its_last_row", "GEMM leaves out the last row of a chunk",
        "linear_attn_qkv_mixed-0", edit_kernel("_multiply_tile", "place < end", "place < end - 1"), FIRST_TRUNK_STEP,
    ),
    Mutant(
        "expert_gets_one_tile", "an expert's rows past its first GEMM tile are left out",
        "ffn_moe_gate-0", edit_kernel("matmul_kernel", "(size + (ROWS - 1)) // ROWS", "tl.minimum(size, 1)"),
        BOUNDARIES,
    ),
    Mutant(
        "splits_merged_without_rescaling", "attention's splits are added without being brought to one maximum",
        "attn_pregate-1",
        edit_kernel("attention_merge_kernel", "tl.max(top, axis=0, keep_dims=True)", "tl.maximum(top, -1e30)"),
        BOUNDARIES,
    ),
    Mutant(
        "split_drops_its_last_key", "a full attention split leaves out its last key",
        "attn_pregate-1", edit_kernel("attention_splits_kernel", "(split + 1) * span", "(split + 1) * span - 1"),
        BOUNDARIES,
    ),
    Mutant(
        "attention_off_by_3e_5", "decode attention comes out 3e-5 too large",
        DECODE_BOUND, edit_kernel("attention_merge_kernel", "merged = ", "merged = 1.00003 * "),
        TapsPart(DECODE_BOUND, steps=6),
    ),
    Mutant(
        "last_cell_never_written", "K and V are not written to the cache's last cell",
        LAST_CELL, edit_kernel("attention_inputs_kernel", "position < capacity", "position < capacity - 1"),
        BitwisePart(bitwise.cache_is_used_to_its_last_cell),
    ),
    Mutant(
        "last_cell_never_read", "decode attention stops short of the cache's last cell",
        LAST_CELL, edit_kernel("attention_splits_kernel", "capacity - 1", "capacity - 2"),
        BitwisePart(bitwise.cache_is_used_to_its_last_cell),
    ),
    Mutant(
        "rope_position_wraps", "RoPE's position wraps round at 16,384",
        "Qcur-1", edit_kernel("_norm_and_rotate", "position.to(", "(position % 16384).to("), TapsPart(suite.LONG),
        needs_card=True,
    ),
    Mutant(
        "softmax_counts_padding", "the router's softmax counts the padding after the last expert",
        "ffn_moe_probs-0", edit_kernel("route_rows", 'other=-float("inf")', "other=0.0"), FIRST_TRUNK_STEP,
    ),
    Mutant(
        "q8_0_codes_off_by_one", "Q8_0's codes are centred on 127",
        "model.input_embed", edit_kernel("decode_q8_0", "BYTE_BIAS + 128", "BYTE_BIAS + 127"), FIRST_TRUNK_STEP,
    ),
    Mutant(
        "q4_k_minimum_added", "Q4_K's minimum is added, not subtracted",
        "ffn_moe_gate-0", edit_kernel("_scale_and_offset", "-(own >> 8)", "own >> 8"), FIRST_TRUNK_STEP,
    ),
    Mutant(
        "q6_k_scales_unsigned", "Q6_K's scales are read as unsigned",
        "result_output", edit_kernel("decode_q6_k", ".to(tl.int8)", ".to(tl.uint8)"), FIRST_TRUNK_STEP,
    ),
)  # fmt: skip

_AT_AWKWARD_SIZES = (
    Mutant(
        "gemv_drops_its_last_unit", "GEMV leaves out the last 32 columns of a row that does not fill its span",
        "result_output", edit_kernel("row_products", "< UNITS)[:, None], whole", "< UNITS - 1)[:, None], whole"),
        FIRST_TRUNK_STEP,
    ),
    Mutant(
        "gemv_loop_drops_its_last_unit", "GEMV leaves out the last 32 columns of a row that takes several spans",
        "mtp_eh_proj-2", edit_kernel("row_products", "(start + tl.arange", "(start + 1 + tl.arange"),
        FIRST_DECODE, needs_card=True,
    ),
    Mutant(
        "embedding_writes_one_span", "every program of the embedding writes a row's first span",
        "model.input_embed", edit_kernel("embed_kernel", "tl.program_id(1) * SPAN + ", ""), FIRST_TRUNK_STEP,
    ),
    Mutant(
        "experts_drop_their_last_unit", "the routed down projections leave out their last 32 columns",
        "ffn_moe_down-0", edit_kernel("experts_down_kernel", "place % SPAN < UNITS", "place % SPAN < UNITS - 1"),
        FIRST_DECODE,
    ),
    Mutant(
        "shared_expert_drops_its_last_unit", "the shared expert's down projection leaves out its last 32 columns",
        "ffn_shexp-0", edit_kernel("experts_down_kernel", "< SHARED_UNITS)", "< SHARED_UNITS - 1)"), FIRST_DECODE,
    ),
    Mutant(
        "norm_counts_padding", "a norm divides by its width rounded up to a power of two",
        awkward.TAPS_CLAUSE, edit_kernel("add_and_norm", "eps, COLUMNS)", "eps, x.shape[1])"),
        TapsPart(awkward.TAPS_CLAUSE, steps=1),
    ),
)  # fmt: skip

MUTANTS = (
    *(replace(mutant, model="two layers") for mutant in _ON_TWO_LAYERS),
    *(replace(mutant, model=AWKWARD) for mutant in _AT_AWKWARD_SIZES),
)
