"""The verdict on another engine's taps. It needs no GPU, no Triton and no llama.cpp."""

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tapgate.gates.judge import Judge, Judgement, Run, VersusReference, drift
from tapgate.gates.judge.activation_quant import with_activation_quant
from tapgate.gates.judge.align import Aligned
from tapgate.gates.judge.diagnose.messages import listed
from tapgate.gates.judge.outcome import count
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.qwen35 import tap_names
from tapgate.gates.verdict import Failure, GateResult
from tapgate.model.device import find_device
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile, open_model
from tapgate.refsets import source as declared
from tapgate.refsets.foreign.open import Names, apply_map, open_taps
from tapgate.refsets.source import TapSource
from tapgate.refsets.store.reader import open_set

PathLike = str | os.PathLike[str]

_UNKNOWN_SHOWN = 8
_FLAGS = {"activations": "--precision", "state": "--state-precision", "kv": "--kv-precision"}


def compare(
    taps: PathLike | TapSource,
    model: PathLike | ModelFile,
    *,
    precision: str | None = None,
    state: str | None = None,
    kv: str | None = None,
    pairing: str | None = None,
    activation_quant: str | None = None,
    refset: PathLike | None = None,
    names: Names = None,
    device: str = "cpu",
    blind_spots: bool = True,
    progress: Callable[[str], None] | None = None,
) -> GateResult:
    """Hold each tap to the oracle, given the engine's own earlier taps, and to `refset` if there is one.

    What is left as None is taken from the taps' own declaration. Raises `BadInput` if nothing could be checked.
    """
    model = model if isinstance(model, ModelFile) else open_model(Path(model))
    declared.Info(pairing=pairing, precision=declared.Precision(precision, state, kv))  # refuses unknown values
    source = _open(taps, model, names, pairing)
    run = _run(source, precision, state, kv, pairing)
    model, notices = with_activation_quant(model, run, activation_quant, find_device(device).name)
    notices += _unknown_names(source, model)
    jobs: dict[str, Run | VersusReference] = {"taps_follow_from_their_inputs": run}
    if refset is not None:
        reference = replace(_run(open_set(Path(refset), model.identity())), spans=False)
        aligned = Aligned(reference, run, model.spec)
        notices += _unmatched(aligned)
        jobs |= {"reference_is_explained": reference, "taps_are_held_to_the_set": VersusReference(run, reference)}

    judge = Judge(model, find_device(device).name, progress)
    outcomes = dict(zip(jobs, judge.judge(*jobs.values()), strict=True))
    own = outcomes["taps_follow_from_their_inputs"]
    if not any(outcome.failure for outcome in outcomes.values()):
        _refuse_if_empty(own, outcomes.get("taps_are_held_to_the_set"), notices)

    result = GateResult("compare", [], notices)
    result.data = {
        "precision": {name: getattr(run.precision, name) for name in _FLAGS},
        "pairing": run.pairing,
        "heat": {name.replace("_", " ").capitalize(): outcome.heat() for name, outcome in outcomes.items()},
        "ties": outcomes.get("taps_are_held_to_the_set", own).ties(),
    }
    if refset is not None:
        result.data["drift"] = drift(source, aligned)
    if own.failure:
        own.failure = _with_hints(judge, run, own.failure, result)
        result.data["suspects"] = own.suspects
        result.notices += [own.advice] if own.advice else []
    result.notices += _unjudged(own)
    result.clauses = [outcome.clause(name) for name, outcome in outcomes.items()]
    if result.passed and blind_spots:
        result.data["blind_spots"] = blind = judge.blind_spots(run)
        if blind:
            heading = f"with {run.precision}, these taps could not have shown {count(len(blind), 'known fault')}:"
            result.notices += [heading, *(f"  {fault}" for fault in blind)]
    return result


def assert_taps(taps: PathLike | TapSource, model: PathLike | ModelFile, **options: object) -> GateResult:
    """For pytest: raise an `AssertionError` that names the first bad op. Takes the options of `compare`."""
    __tracebackhide__ = True
    result = compare(taps, model, **{"blind_spots": False, **options})  # type: ignore[arg-type]
    if failure := result.first_failure:
        lines = [f"FAIL {failure.message}", *(f"matches: {match}" for match in failure.matches), *result.notices]
        raise AssertionError("\n".join(lines))
    return result


def _open(taps: PathLike | TapSource, model: ModelFile, names: Names, pairing: str | None) -> TapSource:
    if isinstance(taps, str | os.PathLike):
        return open_taps(taps, model.spec, names, model.identity(), pairing)
    if taps.info.model not in (None, model.identity()):
        raise BadInput("the taps were made from another model")
    return apply_map(taps, model.spec, names)


def _run(
    source: TapSource,
    activations: str | None = None,
    state: str | None = None,
    kv: str | None = None,
    pairing: str | None = None,
) -> Run:
    """A flag outranks the taps' declaration. An undeclared KV cache is taken to be 16-bit, as nearly all are."""
    own = source.info.precision
    if not (activations := activations or own.activations):
        raise BadInput("the taps do not declare their precision: give --precision f32, f16, bf16 or ggml")
    precision = Precision(
        activations, state or own.state or "f32", kv or own.kv or ("bf16" if activations == "bf16" else "f16")
    )
    return Run(source, precision, pairing or source.info.pairing or "zero-row")


def _unknown_names(source: TapSource, model: ModelFile) -> list[str]:
    """A notice for each name that the model's graph lacks, with the nearest that it has."""
    known = {graph: dict.fromkeys(tap_names(model.spec, graph)) for graph in ("trunk", "draft")}
    unknown: dict[str, str] = {}
    for index, step in enumerate(source.steps):
        unknown |= {name: step.graph for name in sorted(source.names(index)) if name not in known[step.graph]}
    notices = [_unknown(name, graph, known) for name, graph in list(unknown.items())[:_UNKNOWN_SHOWN]]
    if rest := list(unknown)[_UNKNOWN_SHOWN:]:
        notices.append(f"also unknown and not judged: {listed(rest, 3 * _UNKNOWN_SHOWN)}")
    return notices


def _unknown(name: str, graph: str, known: Mapping[str, Mapping[str, None]]) -> str:
    other = "draft" if graph == "trunk" else "trunk"
    if name in known[other]:
        return f"tap {name} was not judged: it is the {other}'s, and lies in a step of the {graph}"
    nearest = difflib.get_close_matches(name[:100], [*known[graph], *known[other]], n=3, cutoff=0.2)
    return f"unknown tap {name} was not judged" + (f"; nearest: {', '.join(nearest)}" if nearest else "")


def _unmatched(aligned: Aligned) -> list[str]:
    advice = "`tapgate dump --like TAPS` makes a set for the same steps"
    if len(aligned.unmatched) == len(aligned.steps):
        raise BadInput(f"the reference set has the tokens of none of these steps; {advice}")
    steps = listed([str(step) for step in aligned.unmatched])
    return [f"not held to the set, which lacks their rows or pairs the draft otherwise: step {steps}; {advice}"] * bool(
        steps
    )


def _refuse_if_empty(own: Judgement, held: Judgement | None, notices: Sequence[str]) -> None:
    if not own.compared:
        if own.scores:
            cause = "across these gaps, every band is larger than its tap. Tap l_out of each layer"
        elif own.given:
            cause = f"the inputs of {listed(own.given)} are neither tapped nor computable"
        else:
            cause = "no tap has a name that the model's graph has"
        raise BadInput("; ".join([f"nothing was checked: {cause}", *notices]))
    if held and not held.compared:
        raise BadInput("nothing was held to the set: it has none of these taps at these steps")


def _with_hints(judge: Judge, run: Run, failure: Failure, result: GateResult) -> Failure:
    """Say so if another declaration would have explained the failing tap."""
    if failure.error is None:
        return failure
    flags = [
        f"{flag} {getattr(fit, name)}"
        for fit in judge.coarser_fits(run, failure)
        for name, flag in _FLAGS.items()
        if getattr(fit, name) != getattr(run.precision, name)
    ]
    result.data["fits"] = flags
    hints = [f"it fits a coarser precision than declared: {' or '.join(flags)}"] * bool(flags)
    if pairing := judge.other_pairing_fits(run, failure):
        hints.append(f"it fits --pairing {pairing}")
    return replace(failure, message="; ".join([failure.message, *hints]))


def _unjudged(own: Judgement) -> list[str]:
    blunt = [name for name, score in own.scores.items() if not score.conclusive_rows]
    notices = [f"taken as given in steps that lack their inputs: {listed(own.given)}"] * bool(own.given)
    return notices + [
        f"{count(len(blunt), 'tap')} could not have failed, for want of taps before: {listed(blunt)}"
    ] * bool(blunt)
