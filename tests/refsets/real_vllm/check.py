"""vLLM itself, from a checkpoint to a verdict. It is too large for CI, so pytest runs this file only when it is named:

TAPGATE_VLLM=/python/that/has/vllm pytest tests/refsets/real_vllm/check.py
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from checkpoint_export import export

import tapgate.refsets
from tapgate.gates.compare import compare
from tapgate.refsets.foreign.open import open_taps
from tapgate.tools.fixture import Realism, tiny_model

ENVIRONMENT = {
    "PYTHONPATH": str(Path(tapgate.refsets.__file__).parents[2]),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # to hand the fault to the workers
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
SEEN_IN = {  # what some step must show, if the scenario did its job
    "prefix": lambda step: step.prefix_from is not None,
    "mtp": lambda step: step.graph == "trunk" and step.keep < step.rows,
    "tp2": lambda step: step.slot > 0,
}


@pytest.mark.parametrize(
    ("architecture", "scenario"),
    [("qwen35moe", "prefix"), ("qwen35moe", "mtp"), ("qwen35moe", "tp2"), ("qwen3next", "mtp")],
)
def test_vllm_passes_and_fails_at_a_fault(tmp_path, architecture, scenario):
    sizes = {"delta_dim": 128, "head_dim": 128}  # which its CPU kernels take
    model = tiny_model(
        tmp_path / "model.gguf", "F32", architecture=architecture, realistic=Realism(acceptance=0.4), **sizes
    )
    folder = export(model, tmp_path / "model", torch.bfloat16)
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"].pop("mrope_section", None)  # its CPU build crashed with M-RoPE and a draft
    (folder / "config.json").write_text(json.dumps(config))
    command = [os.environ["TAPGATE_VLLM"], Path(__file__).with_name("record.py"), folder, tmp_path, scenario]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True)
    assert any(map(SEEN_IN[scenario], open_taps(tmp_path / "right", model.spec).steps))
    result = compare(tmp_path / "right", folder, blind_spots=False)
    assert result.passed, result.first_failure
    known = []
    if scenario == "mtp":  # vLLM 0.32 feeds a chunk's last draft row the prompt's last token, not the next one
        known = [finding.tap for finding in compare(tmp_path / "chunked", folder, blind_spots=False).findings]
        assert known == ["mtp_tok_embd-2"]
    found = compare(tmp_path / "faulty", folder, blind_spots=False).findings
    assert sorted(finding.tap for finding in found) == [*known, "z-0"]
