import pytest
import torch

from tapgate.refsets import Recorder
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.source import DeclaredPrecision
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
