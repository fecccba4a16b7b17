"""The verdict on another engine's taps. It needs no GPU, no Triton and no llama.cpp."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from tapgate.gates.judge import Judge, Judgement, Run, VersusReference, coverage, drift
from tapgate.gates.judge.activation_quant import with_activation_quant
from tapgate.gates.judge.align import Aligned
from tapgate.gates.judge.diagnose.signatures import KNOWN_FAULTS
from tapgate.gates.judge.invariance import same_bits
from tapgate.gates.judge.names import Respeller, unknown_names
from tapgate.gates.oracle.error.precision import Precision, usual_kv
from tapgate.gates.oracle.taps import nodes_by_name, tap_names
from tapgate.gates.verdict import Clause, GateResult
from tapgate.model.conventions import UNDECLARED, Declared
from tapgate.model.device import CPU, Device, find_device
from tapgate.model.errors import Absent, BadInput
from tapgate.model.file import ModelFile, open_model
from tapgate.model.messages import listed
from tapgate.refsets.foreign.open import Names, apply_map, open_taps
from tapgate.refsets.source import DeclaredPrecision, Edited, Info, TapSource, op_precisions, precision_of_op
from tapgate.refsets.store.reader import open_set

PathLike = str | os.PathLike[str]

OWN, REFERENCE, HELD = "taps_follow_from_their_inputs", "reference_is_explained", "taps_are_held_to_the_set"


class Inconclusive(BadInput, AssertionError):
    """Nothing failed, but the taps prove too little to pass."""

    def __init__(self, result: GateResult) -> None:
        super().__init__("\n".join([result.error or "", *_lines(result)]))
        self.result = result

    def __reduce__(self) -> tuple[type, tuple[GateResult]]:
        return Inconclusive, (self.result,)


def compare(
    taps: PathLike | TapSource,
    model: PathLike | ModelFile,
    *,
    precision: str | None = None,
    state: str | None = None,
    kv: str | None = None,
    accumulation: str | None = None,
    op_precision: Mapping[str, str] | Iterable[str] = (),
    pairing: str | None = None,
    conventions: Declared = (),
    activation_quant: str | None = None,
    refset: PathLike | None = None,
    names: Names = None,
    waive: str | Iterable[str] = (),
    batch_invariant: bool = False,
    allow_unjudged: bool = False,
    device: str = "cpu",
    blind_spots: bool = True,
    progress: Callable[[str], None] | None = None,
) -> GateResult:
    """Hold each tap to the oracle, given the engine's own earlier taps, and to `refset` if there is one.

    What is left as None is taken from the taps' own declaration. An inconclusive run has an `error`, and one in
    which no tap at all could be judged raises `Inconclusive`.
    """
    model = model if isinstance(model, ModelFile) else open_model(Path(model))
    given = DeclaredPrecision(precision, state, kv, accumulation, op_precisions(op_precision))
    source, notices = _open(taps, model, names, pairing)
    model = model.following(source.info.conventions).following(conventions)
    waivers = (waive,) if isinstance(waive, str) else tuple(waive)
    run = replace(_declared(source, Info(precision=given, pairing=pairing), model), waivers=waivers)
    jobs: dict[str, Run | VersusReference] = {OWN: replace(run, foreign=True, coverage=blind_spots)}
    if refset is not None:
        reference = _declared(open_set(Path(refset), model.identity()), Info(), model)
        reference = replace(reference, spans=False, waivers=waivers, is_reference=True)
        reference = _comparable(reference, model, notices)
        aligned = Aligned(reference, run, model.spec)
        notices += _unmatched(aligned)
        jobs |= {REFERENCE: reference, HELD: VersusReference(run, reference)}

    device = oracle_device(device, notices.append).name
    model, quantized = with_activation_quant(model, run, activation_quant, device)
    notices += quantized
    outcomes = dict(zip(jobs, Judge(model, device, progress).judge(*jobs.values()), strict=True))
    result = GateResult("compare", [_clause(name, outcome) for name, outcome in outcomes.items()], notices)
    result.data = _data(run, outcomes)
    if model.spec.has_conventions:
        result.data["conventions"] = model.spec.conventions.as_dict()
    if refset is not None:
        result.data["drift"] = drift(source, aligned)
    if batch_invariant:
        result.clauses.append(same_bits(run, model.spec))
    unused = [pattern for pattern in waivers if pattern not in {finding.waived_by for finding in result.findings}]
    notices += [f"nothing needed the waiver {listed([repr(pattern) for pattern in unused])}"] * bool(unused)
    _note_what_was_not_judged(result, outcomes[OWN], run, model, allow_unjudged)
    if result.error and not outcomes[OWN].compared:
        raise Inconclusive(result)
    if blind_spots and not result.first_failure and outcomes[OWN].compared:
        _note_what_was_proved(result, outcomes[OWN], run, model)
    return result


def assert_taps(taps: PathLike | TapSource, model: PathLike | ModelFile, **options: Any) -> GateResult:
    """For pytest: raise wherever `tapgate compare` would not exit 0. It takes the options of `compare`.

    A failure raises an `AssertionError` that names every finding, and an inconclusive run raises `Inconclusive`.
    """
    __tracebackhide__ = True
    result = compare(taps, model, **{"blind_spots": False, **options})
    if result.first_failure:
        raise AssertionError("\n".join(_lines(result)))
    if result.error:
        raise Inconclusive(result)
    return result


def _lines(result: GateResult) -> list[str]:
    return [*(line for finding in result.findings for line in finding.lines()), *result.notices]


def oracle_device(wanted: str, notice: Callable[[str], None]) -> Device:
    """Resolve a `--device` value. `auto` takes the CPU if the GPU is too full, or torch cannot run on it."""
    device = find_device(wanted)
    if device.notice:
        notice(device.notice)
    if not device.is_gpu:
        return device
    try:
        torch.zeros(Judge.GPU_BYTES // 8 if wanted == "auto" else 1, dtype=torch.float64, device=device.name)[0].item()
    except RuntimeError as error:
        cause = f"the oracle cannot run on {device.description}: {str(error).partition(chr(10))[0]}"
        if wanted != "auto":
            raise Absent(f"{cause}. Use --device cpu") from None
        notice(f"{cause}; it runs on the CPU")
        return CPU
    return device


def _open(
    taps: PathLike | TapSource, model: ModelFile, names: Names, pairing: str | None
) -> tuple[TapSource, list[str]]:
    respell = Respeller(model.spec)
    if isinstance(taps, str | os.PathLike):
        source = open_taps(taps, model.spec, names, model.identity(), pairing, respell=respell)
    elif taps.info.model in (None, model.identity()):
        source = apply_map(taps, model.spec, names, respell=respell)
    else:
        raise BadInput("the taps were made from another model")
    return source, [*source.notices, *respell.notices(source), *unknown_names(source, model.spec)]


def _declared(source: TapSource, flags: Info, model: ModelFile) -> Run:
    """A flag outranks the taps' declaration."""
    given, own = flags.precision, source.info.precision
    if not (activations := given.activations or own.activations):
        raise BadInput("the taps do not declare their precision: give --precision f32, f16, bf16 or ggml")
    for rule in given.ops:
        if not any(precision_of_op((rule,), name) for name in nodes_by_name(model.spec)):
            raise BadInput(f"--op-precision {rule[0]}={rule[1]} matches no tap of this model")
    precision = Precision(
        activations,
        state=given.state or own.state or "f32",
        kv=given.kv or own.kv or usual_kv(activations),
        accumulation=given.accumulation or own.accumulation,
        ops=given.ops + own.ops,
    )
    return Run(source, precision, flags.pairing or source.info.pairing or "zero-row")


def _comparable(reference: Run, model: ModelFile, notices: list[str]) -> Run:
    """The reference, without its draft's taps if it computes the draft by other conventions."""
    spec, declared = model.spec, reference.source.info.conventions
    if not spec.has_conventions or UNDECLARED.declared(declared) == spec.conventions:
        return reference
    notices.append("the draft is not held to the set, which follows other conventions")
    return replace(reference, source=Edited(reference.source, dict.fromkeys(tap_names(spec, "draft"))))


def _unmatched(aligned: Aligned) -> list[str]:
    advice = "`tapgate dump --like TAPS` makes a set for the same steps"
    if len(aligned.unmatched) == len(aligned.steps):
        raise BadInput(f"the reference set has the tokens of none of these steps; {advice}")
    if not aligned.unmatched:
        return []
    steps = listed([str(step) for step in aligned.unmatched])
    return [f"not held to the set, which lacks their rows or pairs the draft otherwise: step {steps}; {advice}"]


def _clause(name: str, outcome: Judgement) -> Clause:
    if outcome.compared or outcome.failure:
        return outcome.clause(name)
    reason = "the set has none of these taps at these steps" if name == HELD else "no tap could be judged"
    return replace(Clause.not_run(name, reason), findings=tuple(outcome.findings))


def _data(run: Run, outcomes: Mapping[str, Judgement]) -> dict[str, Any]:
    own = outcomes[OWN]
    precision = {name: getattr(run.precision, name) for name in ("activations", "state", "kv", "accumulation")}
    data = {
        "precision": precision | {"ops": dict(reversed(run.precision.ops))},
        "pairing": run.pairing,
        "heat": {name.replace("_", " ").capitalize(): outcome.heat() for name, outcome in outcomes.items()},
        "ties": outcomes.get(HELD, own).ties(),
        "margins": own.margins(),
    }
    return data | ({"suspects": own.suspects, "fits": own.fits} if own.failure else {})


def _note_what_was_not_judged(result: GateResult, own: Judgement, run: Run, model: ModelFile, allowed: bool) -> None:
    if own.unjudged:
        result.notices.append(f"taken as given in steps that lack their inputs: {listed(own.unjudged)}")
    reasons = coverage.gaps(own, run, model.spec)
    reasons += [
        f"{clause.name} did not run: {clause.detail}" for clause in result.clauses[1:] if clause.verdict == "not_run"
    ]
    if not reasons:
        return
    if result.first_failure:
        result.notices += reasons
    elif allowed and own.compared:
        result.clauses.append(
            Clause.judged("unjudged_taps_are_allowed", 1, "--allow-unjudged passes an inconclusive run")
        )
        result.notices += reasons
    else:
        result.error = "; ".join(reasons)


def _note_what_was_proved(result: GateResult, own: Judgement, run: Run, model: ModelFile) -> None:
    ops, blind = coverage.sensitivity(own, model.spec), coverage.blind_spots(own, model)
    sharpen = coverage.sharpening(own, ops, run, model.spec)
    result.data["sensitivity"], result.data["sharpen"] = [asdict(op) for op in ops], sharpen
    result.data["blind_spots"] = [KNOWN_FAULTS[fault].title for fault in blind]
    result.notices += coverage.sensitivity_lines(ops)
    if blind:
        result.notices += coverage.blind_spot_lines(blind, run)
    if sharpen:
        result.notices += ["to sharpen the run:", *(f"  {line}" for line in sharpen)]
