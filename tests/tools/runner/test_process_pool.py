import joblib
import pytest

from tapgate.tools.runner.process_pool import in_parallel


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="jobs run in parallel only on two cores")
def test_each_job_keeps_to_one_thread(monkeypatch):
    def threads(name):
        import torch

        return torch.get_num_threads()

    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert list(in_parallel(threads, ["a", "b"])) == [1, 1]
