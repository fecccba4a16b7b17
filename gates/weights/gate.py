"""The weights gate's clauses, in order."""

from pathlib import Path

from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause, GateResult
from tapgate.gates.weights import config, vocabulary
from tapgate.gates.weights.comparison import Comparison, TensorScore, every_tensor_is_accounted_for, values_clause
from tapgate.gates.weights.sanity import states_never_grow, values_are_finite
from tapgate.model.arch.architecture import split_name
from tapgate.model.file import ModelFile
from tapgate.model.files.gguf.types import FLOAT_TYPES
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.metadata import CheckpointMetadata
from tapgate.model.messages import naming, shown

_FLOATS, _QUANTIZED = "float_tensors_are_exact", "quantized_tensors_are_within_their_error"
_OF_TOKENIZER = (vocabulary.TOKENIZER, vocabulary.SPECIAL_TOKENS)
_NEED_A_CHECKPOINT = (config.NAME, "every_tensor_is_accounted_for", _FLOATS, _QUANTIZED, *_OF_TOKENIZER)


def run(request: Request) -> GateResult:
    if request.checkpoint is None:
        result = GateResult("weights", [Clause.not_run(name, "needs --checkpoint DIR") for name in _NEED_A_CHECKPOINT])
        proven: set[str] = set()
    else:
        result, proven = _against_checkpoint(request, request.checkpoint)
    result.clauses += [values_are_finite(request, proven), states_never_grow(request)]
    return result


def _against_checkpoint(request: Request, folder: Path) -> tuple[GateResult, set[str]]:
    """The clauses that need a checkpoint, and the tensors that agree with it."""
    model = request.model
    model.require_gguf("the comparison with --checkpoint")
    with naming(shown(folder, 4096)):
        checkpoint = Checkpoint(folder)
        header = config.header_matches_config(model.spec, checkpoint)
        tokenizer_clauses, tokenizer_notices = _tokenizer(model, checkpoint)
    comparison = Comparison(model, checkpoint, request.device.name)
    scores = comparison.scores(request.progress)
    clauses = [
        header,
        every_tensor_is_accounted_for(comparison),
        values_clause(_FLOATS, "float", comparison, [score for score in scores if score.type in FLOAT_TYPES]),
        values_clause(_QUANTIZED, "quantized", comparison, [s for s in scores if s.type not in FLOAT_TYPES]),
        *tokenizer_clauses,
    ]
    heat = {"The file against its checkpoint": [_heat(score) for score in scores]}
    result = GateResult("weights", clauses, _notices(comparison) + tokenizer_notices, {"heat": heat})
    return result, {score.name for score in scores if not score.failed}


def _tokenizer(model: ModelFile, checkpoint: Checkpoint) -> tuple[list[Clause], list[str]]:
    """Clauses, and notices of what publishers change on purpose."""
    if not checkpoint.has("tokenizer.json"):
        return [Clause.not_run(name, "the checkpoint has no tokenizer.json") for name in _OF_TOKENIZER], []
    metadata = CheckpointMetadata(checkpoint, model.spec.vocab)
    ours, theirs = vocabulary.Vocabulary(model.metadata), vocabulary.Vocabulary(metadata)
    clauses = [
        vocabulary.tokenizer_matches_checkpoint(ours, theirs),
        vocabulary.special_tokens_match_checkpoint(ours, theirs, checkpoint),
    ]
    optional = {"tokenizer.chat_template": "chat template", "tokenizer.ggml.padding_token_id": "padding token"}
    changed = [what for key, what in optional.items() if metadata.get(key) not in (None, model.metadata.get(key))]
    notices = [f"the file's {what} is not the checkpoint's" for what in changed]
    if theirs.get("pre") is None:
        notices.append("the pre-tokenizer was not compared: the checkpoint's is not one of Qwen's")
    return clauses, notices


def _notices(comparison: Comparison) -> list[str]:
    notices = []
    if draft := comparison.left_out():
        reason = comparison.model.no_draft_reason
        notices.append(f"the checkpoint's draft ({len(draft)} tensors) was not compared: {reason}")
    if vision := comparison.checkpoint.vision_tensors:
        notices.append(f"the checkpoint's {vision} vision tensors were not compared")
    if comparison.checkpoint.format == "mlx":
        notices.append("the checkpoint has MLX's layout, so its norm gains include their 1 already")
    return notices


def _heat(score: TensorScore) -> dict[str, object]:
    (layer, role), miss = split_name(score.name), score.miss
    tap = role if layer is None else f"{role}-{layer}"
    return {"tap": tap, "ratio": miss.ratio, "error": miss.error, "band": miss.band, "step": None, "row": miss.row}
