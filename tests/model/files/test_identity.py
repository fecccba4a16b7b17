"""Every stored tap set and evidence record holds an identity. These digests are those of release 9a97415."""

from dataclasses import asdict, dataclass, replace

import numpy as np
import pytest
from gguf_edits import Editable

from tapgate.model.file import Stored, open_model
from tapgate.model.spec import Spec, Yarn
from tapgate.refsets.defaults import MODEL


def with_yarn(path):
    file = Editable.read(MODEL)
    file.set("rope.scaling.type", "yarn")
    file.set("rope.scaling.factor", 4.0)
    file.set("rope.scaling.original_context_length", 4096)
    return open_model(file.write(path))


def large(model):
    """Past the size that is hashed whole, with a matrix and a stack whose every row differs."""
    data, tensors = np.arange(40_000_000, dtype="<u4"), dict(model.tensors)
    for name, shape in (("token_embd.weight", (150_001, 256)), ("blk.0.ffn_up_exps.weight", (7, 1_001, 5_000))):
        entry = replace(tensors[name].entry, type="F32", shape=shape, data=data, offset=0)
        tensors[name] = Stored(name, "F32", shape, entry)
    return replace(model, tensors=tensors)


def test_embedded_model_keeps_its_digest():
    assert open_model(MODEL).identity() == "43146635454ac2c42f0b8a91f7360e2aee52117e5ad86dcb2f03a0d88f593d56"


def test_yarn_model_keeps_its_digest(tmp_path):
    assert with_yarn(tmp_path / "m").identity() == "2ad86f6f762a13ea8eabc273ce88e3fca87714c13a3ce51944a78d8821d3b37e"


def test_sampled_model_keeps_its_digest():
    assert large(open_model(MODEL)).identity() == "242d0959df54129d2e22eb66ead23493c5a205e5f35d78b57a54021a05f226f5"


@dataclass(frozen=True)
class LaterSpec(Spec):
    a_new_field: int = 1


@dataclass(frozen=True)
class LaterYarn(Yarn):
    a_new_field: int = 1


@pytest.mark.parametrize(("value", "same"), [(1, True), (4, False)])
def test_a_later_field_counts_only_away_from_its_default(plain, value, same):
    later = replace(plain, spec=LaterSpec(**asdict(plain.spec), a_new_field=value))
    assert (later.identity() == plain.identity()) == same
    old, new = (replace(plain.spec, yarn=yarn) for yarn in (Yarn(4.0, 64), LaterYarn(4.0, 64, a_new_field=value)))
    assert (replace(plain, spec=old).identity() == replace(plain, spec=new).identity()) == same
