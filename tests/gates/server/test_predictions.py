"""The oracle's run over a server's texts."""

import pytest
import torch

from tapgate.gates.oracle.error.precision import LLAMA_CPP
from tapgate.gates.oracle.forward import Oracle, forward
from tapgate.gates.server import predictions
from tapgate.gates.server.predictions import Predictor
from tapgate.gates.server.queries import ServerCompletion

TEXTS = [ServerCompletion((5, 6, 7), tokens, {}) for tokens in ((8, 9, 10), (8, 9), (8, 40, 41))]


def test_texts_that_share_a_prefix_get_the_rows_that_each_has_alone(model):
    exact = Predictor(model, "cpu", "zero-row", print).predict(TEXTS, [], LLAMA_CPP).exact
    for text in TEXTS:
        alone = forward(model, text.text)["result_output"].log_softmax(-1)
        for row in text.rows():
            assert exact[row.context][row.token] == pytest.approx(alone[len(row.context) - 1, row.token].item())


def test_oracle_moves_to_the_cpu_when_the_gpu_is_full(model, monkeypatch):
    class OnFullGpu:
        def stream(self, *arguments):
            raise torch.OutOfMemoryError("CUDA out of memory")

    def oracle(model, device, *sizes):
        return Oracle(model, device, *sizes) if device == "cpu" else OnFullGpu()

    monkeypatch.setattr(predictions, "Oracle", oracle)
    said = []
    moved, stayed = (Predictor(model, device, "zero-row", said.append) for device in ("cuda", "cpu"))
    assert moved.predict(TEXTS, [], LLAMA_CPP) == stayed.predict(TEXTS, [], LLAMA_CPP)
    assert len(said) == 1 and "runs on the CPU" in said[0]
