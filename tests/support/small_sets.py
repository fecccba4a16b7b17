"""Small tap sets for the tests of the format and the installer."""

import json

import numpy as np

from tapgate.refsets.source import Info
from tapgate.refsets.steps import Step
from tapgate.refsets.store.installer import installing
from tapgate.refsets.store.writer import SetWriter


def fill(folder, model):
    """Two steps. The first step's file is the same in every set, and the second's depends on `model`."""
    writer = SetWriter(folder)
    writer.begin(Step("trunk", 0, (5, 6), (0, 1), 2))
    writer.put("l_out-0", np.ones((2, 4), np.float32))
    writer.begin(Step("trunk", 0, (7,), (2,), 1))
    writer.put("l_out-0", np.full((1, 4096), sum(str(model).encode()), np.float32))
    return writer.finish(Info(model=model))


def install(destination, model, replace=False):
    with installing(destination, replace) as staging:
        return fill(staging, model)


def edit_manifest(folder, change):
    document = json.loads((folder / "manifest.json").read_text())
    change(document)
    (folder / "manifest.json").write_text(json.dumps(document))


def tree(folder):
    """Everything under a folder, with each file's content."""
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}
