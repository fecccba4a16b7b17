from dataclasses import replace

import pytest
from click.testing import CliRunner

from tapgate.tools.dev import auto_depth
from tapgate.tools.fixture import tiny_model

SMALL = {"recurrent": (False,), "experts": 0, "width": 64, "ffn_width": 64, "heads": 2, "kv_heads": 1, "vocab": 512}


def test_proposals_are_right_as_scripted_at_every_depth(tmp_path, device, monkeypatch):
    from tapgate.tools.bench import engine

    samples, decode_sample = [], engine.decode_sample

    def in_one_second(*args):
        samples.append(replace(decode_sample(*args), seconds=1.0))
        return samples[-1]

    monkeypatch.setattr(engine, "decode_sample", in_one_second)
    model = tiny_model(tmp_path / "m.gguf", "F32", **SMALL)
    flags = ["-m", model.path, "--device", device.name, "-n", 2, "-r", 1, "--right", 0, "--right", 1]
    done = CliRunner().invoke(auto_depth.main, list(map(str, flags)), catch_exceptions=False)
    never, always = samples[1:4], samples[6:9]
    assert all(sample.drafted > sample.accepted == 0 for sample in never)
    assert all(sample.drafted == sample.accepted > 0 for sample in always)
    *fixed, auto, share = (float(word.rstrip("%")) for word in done.stdout.splitlines()[-1].split()[1:])
    assert len(fixed) == 4 and share == pytest.approx(100 * auto / max(fixed), abs=0.05)


def test_a_sample_finds_no_experts_left_by_the_one_before(tmp_path, device, monkeypatch):
    from tapgate.model.generate.speculative import Decoder

    held, start = [], Decoder.start

    def counting(decoder, *args, **keywords):
        owners = decoder.engine.caches.experts.owners
        before = int(owners.count_nonzero())
        text = start(decoder, *args, **keywords)
        held.append((before, int(owners.count_nonzero())))
        return text

    monkeypatch.setattr(Decoder, "start", counting)
    model = tiny_model(tmp_path / "m.gguf", "F32", **SMALL | {"experts": 3, "experts_used": 2})
    flags = ["-m", model.path, "--device", device.name, "-n", 2, "-r", 1, "--right", 1, "-ncmoe", 1, "--expert-cache"]
    CliRunner().invoke(auto_depth.main, list(map(str, flags)), catch_exceptions=False)
    assert len(held) > 5 and all(before == 0 < after for before, after in held[-5:])


def test_only_auto_and_the_depths_that_could_be_best_are_sampled_again():
    speeds, taken = {0: 100.0, 1: 90.0, 2: 70.0, 3: 50.0, None: 10.0}, []

    def sample(depth, seed):
        taken.append((depth, seed))
        return speeds[depth] / (1 + 2 * seed)

    assert auto_depth.mean_rates(sample, 2) == pytest.approx([50, 45, 70, 50, 5])
    assert taken[5:] == [(0, 1), (1, 1), (None, 1)]
