"""Files as they really arrive, and files past the limits."""

import io
import json
import os
import random
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save
from small_sets import install

from tapgate.refsets import limits
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.store.containers import open_arrays
from tapgate.refsets.store.reader import open_set

X = torch.arange(12.0).reshape(3, 4)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


CONTENT = {
    "t.safetensors": save({"x": X}),
    "t.npz": written(lambda file: np.savez_compressed(file, x=X.numpy())),
    "t.pt": written(lambda file: torch.save({"x": X}, file)),
    "t/x.npy": written(lambda file: np.save(file, X.numpy())),
}


def read_all(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)
    return {key: read() for key, read in open_arrays(folder / name.split("/")[0]).items()}


def with_zip_field(offset, value):
    """The .npz, with a 16-bit field of its directory's first entry changed."""
    content = bytearray(CONTENT["t.npz"])
    struct.pack_into("<H", content, content.index(b"PK\1\2") + offset, value)
    return content


@pytest.mark.parametrize("name", CONTENT)
def test_a_sound_file_with_a_latin_1_name_is_read(tmp_path, name):
    assert torch.equal(read_all(tmp_path / os.fsdecode(b"caf\xe9"), name, CONTENT[name])["x"], X)


def test_a_set_in_a_folder_with_a_latin_1_name_is_read(tmp_path):
    install(place := tmp_path / os.fsdecode(b"caf\xe9"), "model")
    assert open_set(place).read(0, "l_out-0").sum() == 8


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.npz", with_zip_field(8, 1), "is encrypted"),
        ("t.npz", with_zip_field(10, 9), "compressed with deflate64"),
        ("t.npz", with_zip_field(6, 99), "damaged"),
        ("t.npz", with_zip_field(16, 0), "damaged: Bad CRC"),
        ("t/x.npy", CONTENT["t/x.npy"].replace(b"}", b" "), "damaged"),
        ("t/x.npy", CONTENT["t/x.npy"].replace(b"(3, 4), }" + b" " * 10, b"(3, 40000000000), }"), "damaged"),
        ("t.pt", written(lambda file: torch.save({"x": X}, file, _use_new_zipfile_serialization=False)), "before 1.6"),
        ("t.pt", written(lambda file: torch.save({"x": X.to_sparse()}, file)), "sparse"),
        ("t.pt", written(lambda file: torch.save({"a.b": X, "a": {"b": X}}, file)), "two tensors named 'a.b'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, content, cause):
    with pytest.raises(TapSetError, match=cause):
        read_all(tmp_path, name, content)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CONTENT)
def test_damage_anywhere_gives_a_result_or_a_named_error(tmp_path, name):
    rng, refused = random.Random(0), 0
    for _ in range(150):
        content = bytearray(CONTENT[name])
        content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            read_all(tmp_path, name, content)
        except TapSetError as error:
            assert name.split("/")[0] in str(error)
            refused += 1
    assert refused > 15


def test_a_pt_file_gives_its_nested_tensors_and_token_lists(tmp_path):
    saved = {"layers": [{"out": (X, None, torch.nn.Parameter(-X))}], "tokens": [1, 2], "note": "text"}
    found = read_all(tmp_path, "t.pt", written(lambda file: torch.save(saved, file)))
    assert {name: value.tolist() for name, value in found.items()} == {
        "layers.0.out.0": X.tolist(),
        "layers.0.out.2": (-X).tolist(),
        "tokens": [1, 2],
    }


def test_no_code_in_a_pt_file_runs(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(TapSetError, match="could run code"):
        read_all(tmp_path, "t.pt", written(lambda file: torch.save({"x": Touches()}, file)))
    assert not (tmp_path / "ran").exists()


def test_many_archives_do_not_use_up_the_descriptors(tmp_path):
    (tmp_path / "t.npz").write_bytes(CONTENT["t.npz"])
    before = len(os.listdir("/dev/fd"))
    opened = [open_arrays(tmp_path / "t.npz") for _ in range(100)]
    assert all(torch.equal(arrays["x"](), X) for arrays in opened)
    assert len(os.listdir("/dev/fd")) < before + 20


CAPPED = """
import json, resource, sys, torch
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.open import open_taps
from tapgate.tools.fixture import PRESETS
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
for path, names in json.loads(sys.argv[1]):
    try:
        taps = open_taps(path, PRESETS["tiny"].spec, names)
        print([taps.read(0, name).shape for name in taps.names(0)])
    except TapSetError as error:
        print(error)
"""


def test_input_past_a_limit_is_refused_within_200_mib(tmp_path):
    archive = zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("tokens.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (257 << 20,)})
        for _ in range(257):
            file.write(bytes(1 << 20))
    laughs, loop = [X] * 10, []
    for _ in range(12):
        laughs = [laughs] * 10
    loop.append(loop)
    one = torch.ones(1, dtype=torch.int32)
    saved = {"laughs": laughs, "loop": loop, "wide": {"tokens": [1], "z-0": X[0, 0].expand(1 << 40)}}
    for name, content in (saved | {"long": {"tokens": one.expand(1 << 30)}}).items():
        torch.save(content, tmp_path / f"{name}.pt")
    steps = {"many": [{"tokens": [1]}] * (limits.STEPS + 1), "padded": [{"sequences": [{"padding": 1 << 60}]}]}
    for name, listed in steps.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"steps": listed}))
    for name, depth in {"deep": 40, "deeper": 100_000}.items():
        (tmp_path / f"{name}.json").write_text('{"steps": [], "producer": ' + "[" * depth + "]" * depth + "}")
    with open(tmp_path / "large.json", "wb") as file:
        file.truncate(1 << 32)

    causes = {
        ("bomb.npz", None): "would unpack",
        ("laughs.pt", None): "more than 100,000 items",
        ("loop.pt", None): "nested more than 32",
        ("wide.pt", None): "larger than 16 GiB",
        ("long.pt", None): "the limit is 4,194,304",
        ("many.json", None): "limit of 100,000 steps",
        ("padded.json", None): "4,194,304 rows",
        ("deep.json", None): "nested more than 32",
        ("deeper.json", None): "nested more than 32",
        ("large.json", None): "larger than 128 MiB",
        ("wide.pt", "large.json"): "larger than 1 MiB",
    }
    command = [sys.executable, "-P", "-c", CAPPED, json.dumps(list(causes))]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for line, cause in zip(result.stdout.splitlines(), causes.values(), strict=True):
        assert cause in line
