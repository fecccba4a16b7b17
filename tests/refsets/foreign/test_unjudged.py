"""No tap is skipped in silence."""

import json

import pytest
import torch

from tapgate.gates.compare import compare
from tapgate.model.file import open_model
from tapgate.refsets import defaults
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.open import open_taps
from tapgate.refsets.store.reader import open_set

TOKENS = [321, 588, 360, 14, 662, 314]


@pytest.fixture(scope="module")
def model():
    return open_model(defaults.MODEL)


def write(folder, arrays, steps, **keys):
    torch.save(arrays, folder / "taps.pt")
    (folder / "manifest.json").write_text(json.dumps({"steps": steps, **keys}))
    return folder


def test_a_wrong_tap_fails_though_layers_leaves_it_out(tmp_path, model):
    right = open_set(defaults.REFSET)
    arrays = {name: right.read(0, name) for name in ("attn_norm-0", "l_out-0")}
    arrays["attn_norm-1"] = 2 * right.read(0, "attn_norm-1")
    write(tmp_path, arrays, [{"tokens": TOKENS, "file": "taps.pt"}], layers=[0])
    assert compare(tmp_path, model, precision="ggml", blind_spots=False).first_failure.tap == "attn_norm-1"
    assert "leaves out layer 1" in open_taps(tmp_path, model.spec).notices[0]


def test_a_layers_input_stays_an_input_and_is_named(tmp_path, model):
    arrays = dict.fromkeys(["l_out-1", "l_out-2", "l_out-3", "h_nextn"], torch.ones(1))
    taps = open_taps(write(tmp_path, arrays, [{"tokens": [1], "file": "taps.pt"}], layers=[2]), model.spec)
    [notice] = taps.notices
    assert taps.info.layers == (2,)
    assert "not judged" in notice and notice.endswith("l_out-1, l_out-3")


def test_a_step_with_no_file_is_named_unless_it_is_marked_as_history(tmp_path, model):
    steps = [{"tokens": [1], "tapped": False}, {"tokens": [2]}, {"tokens": [3], "file": "taps.pt"}, {"tokens": [4]}]
    [notice] = open_taps(write(tmp_path, {"l_out-0": torch.ones(1)}, steps), model.spec).notices
    assert "no taps in step 1, 3" in notice


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"tokens": [1, 9, 3]}, "lists the token 9 in row 1, but 'ids' in its file has 2"),
        ({"tokens": [1, 2]}, "has 2 rows, but 'ids' in its file has 3"),
        ({"sequences": [{"tokens": [1]}, {"tokens": [2, 4]}]}, "step 1 lists the token 4 in row 1"),
    ],
)
def test_tokens_that_contradict_the_files_are_refused(tmp_path, model, step, cause):
    with pytest.raises(TapSetError, match=cause):
        open_taps(write(tmp_path, {"ids": [1, 2, 3]}, [step | {"file": "taps.pt"}]), model.spec, {"ids": "tokens"})


def test_a_draft_that_shares_the_trunks_file_is_held_to_its_own_tokens(tmp_path, model):
    steps = [{"file": "taps.pt"}, {"graph": "draft", "tokens": [2, 3], "file": "taps.pt"}]
    assert open_taps(write(tmp_path, {"tokens": [1, 2, 3]}, steps), model.spec).steps[1].tokens == (2, 3)
    with pytest.raises(TapSetError, match=r"'draft\.tokens' in its file has 4"):
        open_taps(write(tmp_path, {"tokens": [1, 2, 3], "draft.tokens": [2, 4]}, steps), model.spec)
