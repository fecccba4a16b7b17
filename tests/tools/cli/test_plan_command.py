import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tapgate.model.memory import available, driver
from tapgate.tools.cli import main

GIB = 1 << 30


def plan(*args):
    return CliRunner().invoke(main, ["plan", *map(str, args)])


def test_items_add_up_and_the_floor_is_exact(full_size_path):
    flags = ["-m", full_size_path, "-c", 4096, "--parallel", 2, "--mtp", 2, "--host-memory", "64G", "--json"]
    found = json.loads(plan(*flags, "--gpu-memory", "12G").stdout)
    assert sum(found["card_items"].values()) == found["card_bytes"] <= 12 * GIB
    assert sum(found["host_items"].values()) == found["host_bytes"] >= found["host_floor_bytes"] > 0
    assert found["card_items"]["kv_cache"] == 2 * 10 * 4096 * 2 * 2 * 256 * 2  # 10 attention layers, K and V, f16
    assert plan(*flags, "--gpu-memory", found["floor_bytes"]).exit_code == 0
    under = plan(*flags, "--gpu-memory", found["floor_bytes"] - 1)
    assert under.exit_code == 2 and "--parallel 1" in under.stderr
    assert json.loads(under.stdout)["floor_bytes"] == found["floor_bytes"]


@pytest.mark.parametrize(
    ("budget", "said"),
    [("11.25G", "the GPU caches 3,538 experts"), ("2.91G", "would not hold"), ("80G", "no experts are offloaded")],
)
def test_it_says_what_became_of_the_expert_cache(full_size_path, budget, said):
    assert said in plan("-m", full_size_path, "--gpu-memory", budget, "--host-memory", "64G", "--expert-cache").stderr


def test_the_default_budget_is_the_free_memory_less_the_context(small, monkeypatch):
    monkeypatch.setattr(driver, "query_gpu", lambda index: driver.Gpu("Some GPU", 8 * GIB))
    assert json.loads(plan("-m", small.path, "--json").stdout)["room_bytes"] == 8 * GIB - available.CONTEXT_BYTES
    assert "free on Some GPU" in plan("-m", small.path).stdout


def test_unified_memory_is_one_pool_that_offload_cannot_stretch(full_size_path, monkeypatch):
    monkeypatch.setattr(driver, "query_gpu", lambda index: driver.Gpu("GB10", None))
    monkeypatch.setattr(available, "free_host_memory", lambda: 100 * GIB)
    found = json.loads(plan("-m", full_size_path, "--json").stdout)
    assert (found["card"], found["room_bytes"], found["n_cpu_moe"]) == ("GB10", 100 * GIB - available.CONTEXT_BYTES, 0)
    monkeypatch.setattr(available, "free_host_memory", lambda: 16 * GIB)
    refused = plan("-m", full_size_path, "--json")
    assert refused.exit_code == 2 and "unified memory" in refused.stderr and not json.loads(refused.stdout)["fits"]


def test_needs_no_gpu_unless_one_is_named(small, monkeypatch):
    monkeypatch.setattr(driver, "query_gpu", lambda index: None)
    assert "no GPU" in plan("-m", small.path).stdout
    assert plan("-m", small.path, "--device", "cuda:1").exit_code == 69


def test_a_count_past_int32_is_refused_by_name():
    for flag in ("-c", "-np"):
        refused = plan("--gpu-memory", "1G", flag, "9" * 23)
        assert refused.exit_code == 2 and flag in refused.stderr and "2147483647" in refused.stderr


def test_imports_neither_torch_nor_triton():
    script = (
        "import sys; from tapgate.tools.cli import main; main(['plan'], standalone_mode=False); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert "GPU floor" in done.stdout
    assert not {"torch", "triton"} & set(done.stdout.split())
