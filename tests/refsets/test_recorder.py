import json

import pytest
import torch

from tapgate.gates.compare import compare
from tapgate.refsets import Recorder, defaults
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.source import DeclaredPrecision, precision_of_op
from tapgate.refsets.steps import Cursor, Step
from tapgate.refsets.store.reader import open_set


def test_hooks_and_taps_are_copied_and_saved(tmp_path):
    torch.manual_seed(0)
    embedding, recorder = torch.nn.Embedding(8, 4).bfloat16(), Recorder(precision="bf16", kv="f16", name="mine")
    recorder.hook(embedding, "model.input_embed")
    tokens = torch.tensor([[1, 2]])
    expected = embedding(tokens).detach().float()  # outside a step, so not recorded
    with recorder.step(tokens):
        recorder.tap("l_out-0", embedding(tokens).mT).detach().zero_()
    for _ in range(2):
        recorder.save(tmp_path / "taps")
    saved = open_set(tmp_path / "taps")
    assert (saved.steps, saved.info.precision) == (recorder.steps, DeclaredPrecision("bf16", None, "f16"))
    assert torch.equal(saved.read(0, "model.input_embed"), expected)
    assert torch.equal(saved.read(0, "l_out-0"), expected.mT)


def test_an_array_is_copied_like_a_tensor():
    recorder, values = Recorder(), torch.ones(1, 4).numpy()
    with recorder.step([1]):
        recorder.tap("l_out-0", values).fill(0)
    assert torch.equal(recorder.read(0, "l_out-0"), torch.ones(1, 4))


def test_positions_follow_what_was_kept():
    recorder = Recorder()

    def take(*args, **kwargs):
        with recorder.step(*args, **kwargs):
            pass
        return recorder.steps[-1].start

    assert [take([1, 2]), take([1, 2], "draft"), take([9], slot=1)] == [0, 0, 0]
    assert [take([3], "draft", keep=0), take([4], "draft", chained=True)] == [2, 3]
    assert [take([3, 4, 5]), take([3, 4, 5], "draft")] == [2, 2]
    recorder.keep(torch.tensor(2))
    assert [take([6]), take([6], "draft"), take([6], slot=1), take([1], start=0), take([2])] == [4, 4, 1, 0, 1]


def test_misuse_is_named_and_records_nothing(tmp_path):
    recorder = Recorder()
    with pytest.raises(TapSetError, match="two taps named z-0"), recorder.step([1]):
        for _ in range(2):
            recorder.tap("z-0", torch.ones(1))
    with pytest.raises(TapSetError, match="do not nest"), recorder.step([1]), recorder.step([2]):
        pass
    with pytest.raises(TapSetError, match="each sequence"), recorder.step([[1, 2], [3, 4]]):
        pass
    with pytest.raises(TapSetError, match="has kept 0 rows"), recorder.step([1], start=4):
        pass
    with pytest.raises(TapSetError, match="no trunk step"):
        recorder.keep(1)
    with pytest.raises(TapSetError, match="nothing was recorded"):
        recorder.save(tmp_path / "taps")
    with pytest.raises(TapSetError, match="not one of"):
        Recorder(precision="half")
    assert not recorder.steps


def test_saving_never_takes_the_place_of_other_files(tmp_path):
    (tmp_path / "notes").write_text("mine")
    recorder = Recorder()
    with recorder.step([1]):
        recorder.tap("z-0", torch.ones(1))
    with pytest.raises(TapSetError, match="notes"):
        recorder.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_each_step_is_followed_a_fixed_number_of_times(monkeypatch):
    taken, take = [], Cursor.take
    monkeypatch.setattr(Cursor, "take", lambda self, step: (taken.append(step), take(self, step)))
    recorder = Recorder()
    for _ in range(500):
        with recorder.step([1, 2]):
            pass
        recorder.keep(1)
    assert recorder.steps[-1].start == 499
    assert len(taken) <= 2 * 500


def test_steps_given_to_add_are_followed_too():
    recorder = Recorder()
    recorder.add(Step("trunk", 0, (1, 2), (0, 1), 2), {})
    with recorder.step([3]):
        pass
    assert recorder.steps[1].start == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_narrow_tap_of_an_f32_engine_keeps_its_type_and_its_allowance(tmp_path, dtype):
    reference, recorder = open_set(defaults.REFSET), Recorder(precision="f32")
    with recorder.step(reference.steps[0].tokens):
        recorder.tap("attn_norm-0", reference.read(0, "attn_norm-0").to(dtype))
        for name in ("model.input_embed", "beta-0"):
            recorder.tap(name, reference.read(0, name))
    recorder.save(tmp_path / "taps")
    assert open_set(tmp_path / "taps").read(0, "attn_norm-0").dtype == dtype
    assert compare(tmp_path / "taps", defaults.MODEL, blind_spots=False).passed


def test_equal_narrow_states_are_stored_once(tmp_path):
    recorder, state = Recorder(), torch.arange(8.0).bfloat16()
    for name in ("new_state-0", "state_predelta-0"):
        with recorder.step([1]):
            recorder.tap(name, state)
    recorder.save(tmp_path / "taps")
    assert len(list(tmp_path.glob("taps/*.safetensors"))) == 1
    assert torch.equal(open_set(tmp_path / "taps").read(1, "state_predelta-0"), state)


@pytest.mark.parametrize(
    ("declared", "resumed", "version"),
    [
        ({"kv": "q8_0"}, {}, 1),
        ({"kv": "fp8"}, {}, 2),
        ({"kv": "q4_0"}, {}, 2),
        ({"accumulation": "f16"}, {}, 2),
        ({"ops": {"z": "f16", "*": "bf16"}}, {}, 2),
        ({}, {"slot": 1, "start": 1, "prefix_from": 0}, 2),
    ],
)
def test_only_a_set_that_needs_version_2_is_written_as_that(tmp_path, declared, resumed, version):
    recorder = Recorder("f32", **declared)
    for options in ({}, resumed):
        with recorder.step([1, 2], **options):
            recorder.tap("z-0", torch.ones(2, 1))
    recorder.save(tmp_path / "taps")
    saved, document = open_set(tmp_path / "taps"), json.loads((tmp_path / "taps/manifest.json").read_text())
    assert (saved.info, saved.steps, document["version"]) == (recorder.info, recorder.steps, version)
    assert saved.identity == document["digest"]
    if version == 1:
        assert set(document["precision"]) == {"activations", "state", "kv"}
        assert "prefix_from" not in document["steps"][1]


def test_an_ops_precision_is_that_of_the_first_pattern_to_match():
    ops = Recorder(ops=["z-1=f32", "z=f16", "ffn_*=bf16"]).info.precision.ops
    assert [precision_of_op(ops, name) for name in ("z-1", "z-10", "ffn_up-0", "beta-0")] == [
        "f32",
        "f16",
        "bf16",
        None,
    ]
    for wrong, cause in {"z": "PATTERN=TYPE", "z=half": "not one of"}.items():
        with pytest.raises(TapSetError, match=cause):
            Recorder(ops=[wrong])
