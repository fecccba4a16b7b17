from contextlib import closing, nullcontext

import pytest
import torch
from kernel_bench import EPS
from tensor_cores import CORES, tensor_cores

from tapgate.gates import awkward
from tapgate.gates.mutants.kernel_edit import edit_kernel
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error import delta_rule
from tapgate.gates.oracle.error.estimate import Estimate, band
from tapgate.gates.oracle.error.precision import ENGINE
from tapgate.gates.request import Request
from tapgate.gates.taps import bitwise, clauses, suite
from tapgate.gates.taps.replay import replay
from tapgate.gates.taps.scenarios import Scenario, StepWriter, tile_crossing_rows
from tapgate.kernels.deltanet.chunked import chunked_delta_rule
from tapgate.kernels.deltanet.common import DeltaLayer, DeltaRows
from tapgate.kernels.runtime.launch import cdiv
from tapgate.kernels.runtime.tiles import DELTA_ROWS
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.tile_edges import tile_edges
from tapgate.tools.fixture import tiny_model

KEY_HEADS, VALUE_HEADS, COUNT = 2, 6, 2 * DELTA_ROWS + 5


def hard_inputs(b, dim):
    """q, k, v, the log of the decay, and beta. Keys are alike, and each value head is extreme in its own way."""
    common = b.normal(KEY_HEADS, dim).abs()
    q, k = (ops.l2_norm(common + noise * b.normal(COUNT, KEY_HEADS, dim), EPS) for noise in (0.5, 0.02))
    v, gate = b.normal(COUNT, VALUE_HEADS, dim), -b.normal(COUNT, VALUE_HEADS).abs()
    beta = (8 + b.normal(COUNT, VALUE_HEADS)).sigmoid()
    gate *= gate.new_tensor([0, 1e-4, 1e-3, 0.1, 3, 160])
    gate[1::DELTA_ROWS, 2] = -1e4  # a running sum would lose the weak decays that follow
    v *= v.new_tensor([1, 1e6, 1, 1e-12, 1, 1])[:, None]
    beta[::3, 4:] *= 1e-5
    return q, k, v, gate, beta


def run(b, inputs, cuts, grouped=False):
    """The output and the last state, in a slot that held NaN."""
    q, k, v, gate, beta = inputs
    dim, unit = q.shape[-1], torch.cat([q, k], 1).flatten(1)
    convolved, gates = torch.cat([b.poison(*unit.shape), v.flatten(1)], 1), torch.cat([beta, gate], 1)
    small = (b.poison(4, convolved.shape[1]), b.poison(VALUE_HEADS), b.poison(VALUE_HEADS), b.poison(dim), EPS)
    layer = DeltaLayer(*small, b.poison(2, 3, VALUE_HEADS, dim, dim), None, grouped)
    output = b.poison(COUNT + 1, VALUE_HEADS * dim)
    for start, end in zip((0, *cuts), (*cuts, COUNT), strict=True):
        rows = DeltaRows(None, *(x[start:end] for x in (convolved, unit, gates, output)), None)
        chunked_delta_rule(layer, b.batch((1, start, end - start)), rows, b.solved(rows))
    assert output[COUNT].isnan().all() and layer.states[0].isnan().all()
    return output[:COUNT].view(v.shape), layer.states[1, (COUNT - 1) % 3].mT


def share_of_band(inputs, output, state, grouped=False):
    """The worst of any one head, which is stricter than the gate's band over all heads."""
    q, k, *rest = (x.double() for x in inputs)
    heads = torch.arange(VALUE_HEADS)
    key_head = heads // (VALUE_HEADS // KEY_HEADS) if grouped else heads % KEY_HEADS
    exact = map(Estimate.exact, (torch.zeros_like(state).double(), q[:, key_head], k[:, key_head], *rest))
    scan = delta_rule.delta_rule(*exact, ENGINE)
    pairs = ((output, scan), (state.flatten(1), scan.state.flat()))
    return torch.cat([((x - oracle.value).norm(dim=-1) / band(oracle.variance)).flatten() for x, oracle in pairs]).max()


@pytest.mark.parametrize(("dim", "grouped"), [(16, False), (64, True)])
def test_hard_heads_fit_the_band_across_ragged_chunks(b, dim, grouped):
    inputs = hard_inputs(b, dim)
    assert share_of_band(inputs, *run(b, inputs, (1, DELTA_ROWS + 4), grouped), grouped) < 1


@pytest.mark.parametrize("core", CORES)
def test_hard_heads_fit_the_band_when_sums_truncate(b, core):
    inputs = hard_inputs(b, 128)
    with tensor_cores(core, "delta_") if b.device == "cpu" else nullcontext():
        assert share_of_band(inputs, *run(b, inputs, ())) < 1


def test_a_cut_after_whole_tiles_changes_no_bit(b):
    inputs = hard_inputs(b, 16)
    assert all(map(torch.equal, run(b, inputs, ()), run(b, inputs, (DELTA_ROWS,))))


@pytest.fixture(scope="module")
def realistic(tmp_path_factory, device):
    sizes = awkward.sizes(device) | {"experts": 0, "experts_used": 0, "expert_width": 0, "has_draft": False}
    sizes["recurrent"] = (True,)
    return Request(tiny_model(tmp_path_factory.mktemp("chunked") / "m.gguf", realistic=True, **sizes), device)


def judged(request):
    """The taps gate's verdict on a chunk that ends in its second tile, and one that follows it."""
    writer = StepWriter(request.model.spec)
    writer.prefill(DELTA_ROWS + 5)
    writer.prefill(3)
    scenario = Scenario("two chunks", writer.steps, (0,))
    with closing(suite.load(request, [scenario])) as engine:
        job = suite.job_for(request.model.spec, scenario, replay(engine, scenario))
    return clauses.every_tap_fits(suite.EXACT, *suite.judge_for(request).judge(job))


FAULTS = {
    "operands in one part": ("to_halves", "* LOW_SCALE", "* 0.0"),
    "substitution skips a row": ("_invert_by_substitution", "range(1,", "range(2,"),
    "state not decayed between tiles": ("delta_scan_kernel", "state * kept_last", "state"),
    "second tile repeats the first's gates": ("delta_solve_kernel", "gates + row *", "gates + i *"),
}


def test_the_taps_gate_passes_on_the_realistic_fixture(b, realistic):
    assert judged(realistic).verdict == "pass"


@pytest.mark.parametrize("fault", FAULTS)
def test_the_taps_gate_catches(b, realistic, fault):
    with edit_kernel(*FAULTS[fault])():
        assert judged(realistic).failure.tap in ("attn_output-0", "new_state-0")


def test_a_long_chunk_has_the_bits_of_the_chunks_that_are_judged(b, realistic):
    """On a GPU, the gate's engine takes longer chunks than the oracle judges."""
    chunk = cdiv(tile_crossing_rows(tile_edges(realistic.model.spec)), DELTA_ROWS) * DELTA_ROWS + DELTA_ROWS
    config = EngineConfig(ctx=chunk + bitwise.PROMPT_ROWS, slots=2, depth=3, chunk=chunk, draft=False)
    with closing(Engine(realistic.model, config, realistic.device)) as engine:
        assert bitwise.prefill_equals_its_tapped_chunks(bitwise.BitwiseHarness(engine, 0)).verdict == "pass"
