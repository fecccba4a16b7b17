"""Runs in vLLM's own Python, for `check.py`: record the engine as it is, and then with a fault."""

import random
import shutil
import sys

DRAFT = {"method": "mtp", "num_speculative_tokens": 2}
SCENARIOS = {  # vLLM's options, and the tokens that every prompt starts with
    "prefix": ({"enable_prefix_caching": True, "max_num_batched_tokens": 384}, 400),  # a block is 384
    "mtp": ({"enable_prefix_caching": False, "max_num_batched_tokens": 128, "speculative_config": DRAFT}, 0),
    "tp2": ({"enable_prefix_caching": False, "tensor_parallel_size": 2}, 0),
}


def inject_fault(model):
    """The last channels of layer 0's fused projection, which are z's, come out 10% too large."""

    def too_large(_module, _inputs, output):
        output[0][:, -128:] *= 1.1

    [module] = [module for name, module in model.named_modules() if name.endswith("layers.0.linear_attn.in_proj_qkvz")]
    module.register_forward_hook(too_large, prepend=True)


def main(checkpoint, out, scenario):
    from vllm import LLM, SamplingParams

    options, shared = SCENARIOS[scenario]
    small = {
        "max_model_len": 512,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 64,
        "dtype": "bfloat16",
        "kv_cache_memory_bytes": 200 << 20,
    }
    worker = "tapgate.refsets.vllm_worker.TapWorker"
    llm = LLM(checkpoint, enforce_eager=True, skip_tokenizer_init=True, worker_extension_cls=worker, **small | options)
    llm.collective_rpc("record_taps", args=(f"{out}/faulty",))

    ids = random.Random(0).choices(range(1, 500), k=1000)
    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)

    def generate(*lengths):
        llm.generate([{"prompt_token_ids": ids[:shared] + ids[-2 * length : -length]} for length in lengths], greedy)

    generate(20, 90, 9)
    generate(12, 5)
    shutil.copytree(f"{out}/faulty", f"{out}/right")
    if scenario == "mtp":
        generate(150)
        shutil.copytree(f"{out}/faulty", f"{out}/chunked")
    llm.apply_model(inject_fault)
    generate(30)


if __name__ == "__main__":
    main(*sys.argv[1:])
