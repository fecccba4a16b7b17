"""The faults that have shipped in real engines, by the id that a signature shares with its mutant."""

from typing import NamedTuple


class KnownFault(NamedTuple):
    title: str  # as `matches` gives it
    shown_by: str  # what a run must hold for the fault to show


_SMALL_QK = "q_conv_predelta and conv_output_silu saved in f32, from an engine that normalises in f32"
_REJECTION = "in a step after one that keeps fewer rows than it ran"
_ROLLBACK = f"state_predelta or the delta rule's attn_output, {_REJECTION}"
_SPARSE = "in rows past the indexer's budget"
_ROPE = "Qcur and Kcur, at positions above 0"

KNOWN_FAULTS = {
    "l2_norm_clamps": KnownFault("L2 norm clamps by epsilon instead of adding it", _SMALL_QK),
    "l2_norm_takes_the_mean": KnownFault("L2 norm takes the mean, not the sum", "q_conv_predelta"),
    "value_heads_read_as_grouped": KnownFault("tiled value heads read as grouped", "the delta rule's attn_output"),
    "value_heads_read_as_tiled": KnownFault("grouped value heads read as tiled", "the delta rule's attn_output"),
    "norm_gains_get_one_twice": KnownFault("+1 added to norm gains twice", "attn_norm"),
    "rope_frequencies_from_head_width": KnownFault("RoPE frequencies from the head width, not the rotary width", _ROPE),
    "rope_turns_the_whole_head": KnownFault("RoPE turns the whole head", _ROPE),
    "delta_output_in_f16": KnownFault(
        "delta output held in f16",
        "the delta rule's attn_output computed and saved in f32, or values that overflow f16",
    ),
    "state_in_bf16": KnownFault("recurrent state held in bf16", "new_state saved in f32, with f32 or ggml activations"),
    "q5_k_experts_decoded_as_q4_k": KnownFault("Q5_K experts decoded as Q4_K", "ffn_moe_topk and ffn_moe_out"),
    "every_third_z_never_written": KnownFault("every third value head's z never written", "z"),
    "draft_fed_before_the_final_norm": KnownFault(
        "draft fed the hidden row before the final norm", "h_nextn, and mtp_hnorm in a draft step"
    ),
    "chain_fed_unnormed_output": KnownFault(
        "chained step fed the draft's un-normed output", "draft.h_nextn, and mtp_h_input in a chained draft step"
    ),
    "hidden_before_embedding": KnownFault(
        "hidden and embedding concatenated in the wrong order", "mtp_eh_proj in a draft step"
    ),
    "draft_gains_lack_their_one": KnownFault("draft norm gains lack their +1", "mtp_enorm in a draft step"),
    "rope_scaling_in_the_trunk_only": KnownFault(
        "RoPE scaling applied to the trunk only", "mtp_Qcur in a draft step, at positions above 0"
    ),
    "draft_shared_expert_never_loaded": KnownFault("draft's shared expert never loaded", "mtp_ffn_out in a draft step"),
    "draft_never_sees_the_prompt": KnownFault(
        "draft cache never sees the prompt", "mtp_attn_pregate in a draft step that follows the prompt"
    ),
    "last_draft_row_takes_a_prediction": KnownFault(
        "a chunk's last draft row takes a predicted token, not the known one",
        "mtp_enorm in a draft step of several rows",
    ),
    "rejected_rows_stay_in_state": KnownFault("rejected rows stay in the recurrent state", _ROLLBACK),
    "conv_window_not_rolled_back": KnownFault("state rolled back, conv window not", f"conv_output_silu, {_REJECTION}"),
    "plain_pass_reads_first_snapshot": KnownFault(
        "plain pass after a multi-row keep reads the first snapshot",
        "a one-row step after a verify step that keeps two rows or more",
    ),
    "verified_state_never_committed": KnownFault(
        "verified state never committed", "a prompt, a step of several rows, and a step after it"
    ),
    "second_chunk_ignores_carried_state": KnownFault(
        "second prompt chunk ignores the carried state", "a prompt in two steps of several rows each"
    ),
    "reused_slot_inherits_state": KnownFault(
        "a reused slot inherits its old state", "a second sequence that starts in a slot that was used before"
    ),
    # Only qwen4exp can have these.
    "delta_gate_is_silu": KnownFault("delta output gated by SiLU, not by a sigmoid", "final_output"),
    "streams_normed_together": KnownFault("residual streams normed together, not one by one", "hc_ffn_norm"),
    "stream_gates_not_divided": KnownFault("stream gates not divided by the number of streams", "hc_attn_gate"),
    "ngram_multipliers_oldest_first": KnownFault("n-gram hash takes its multipliers oldest first", "ple_embd"),
    "ngram_tokens_lost_on_a_rewind": KnownFault("n-gram tokens reset to EOS by a rollback", f"ple_embd, {_REJECTION}"),
    "ngram_tokens_not_rolled_back": KnownFault("rejected tokens stay in the n-gram window", f"ple_embd, {_REJECTION}"),
    "ngram_conv_not_rolled_back": KnownFault("n-gram conv window not rolled back", f"ple_conv_out, {_REJECTION}"),
    "ngram_gate_lacks_its_root": KnownFault("n-gram gate lacks its signed square root", "ple_gate"),
    "ngram_conv_not_dilated": KnownFault("n-gram conv not dilated", "ple_conv_out"),
    "attention_stays_dense": KnownFault("attention stays dense", f"indexer_top_k and attn_pregate, {_SPARSE}"),
    "attention_drops_the_tail": KnownFault("sparse attention drops the incomplete block", "attn_pregate"),
    "block_keys_rotated_at_their_end": KnownFault("block keys rotated at their last position", "indexer_pool_k_new"),
    "indexer_cache_not_rolled_back": KnownFault(
        "rejected rows stay in the indexer's cache",
        "indexer_pool_k_new, where a block begun before a rollback is completed",
    ),
    "indexer_heads_summed_before_relu": KnownFault(
        "indexer sums its heads before the ReLU", f"indexer_top_k, {_SPARSE}"
    ),
}
