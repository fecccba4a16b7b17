"""llama.cpp's figures for the same file, from its own programs."""

import json
import math
import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from tapgate.model.device import Device
from tapgate.model.errors import Absent
from tapgate.tools.bench.llama_server import LlamaFailed, Server, serving
from tapgate.tools.bench.results import (
    CACHED_SERVER,
    LLAMA_BENCH,
    LLAMA_SERVER,
    SHARING_SERVER,
    Decode,
    Figure,
    Prefill,
    Results,
)
from tapgate.tools.bench.workload import Workload

BENCH_SECONDS = 3600
SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")  # no flag or variable turns it off


@dataclass(frozen=True)
class Offload:
    """Where llama.cpp is to keep the routed experts."""

    n_cpu_moe: int = 0
    cache_bytes: int = 0  # llama-bench has no expert cache
    cpu_share: float = 0.0  # of that cache's misses

    @property
    def flags(self) -> list[str]:
        flags = ["-ncmoe", str(self.n_cpu_moe)] if self.n_cpu_moe else []
        flags += ["--moe-cache-mib", str(math.ceil(self.cache_bytes / 2**20))] if self.cache_bytes else []
        return flags + (["--moe-cache-cpu-share", str(self.cpu_share)] if self.cpu_share else [])

    @property
    def server(self) -> str:
        return SHARING_SERVER if self.cpu_share else CACHED_SERVER if self.cache_bytes else LLAMA_SERVER


@dataclass(frozen=True)
class LlamaPrograms:
    """llama.cpp's binaries, and what they are to run."""

    folder: Path
    model: Path
    draft: Path | None
    device: Device
    contexts: tuple[int, ...]
    depths: tuple[int, ...]  # the server starts once for each; 0 is plain

    def __post_init__(self) -> None:
        for name in (LLAMA_BENCH, LLAMA_SERVER) if self.depths else (LLAMA_BENCH,):
            if not (self.folder / name).is_file() or not os.access(self.folder / name, os.X_OK):
                raise Absent(f"no program {name} in {self.folder}: --llama takes the bin folder of a llama.cpp build")

    def measure(
        self, work: Workload, offloads: Sequence[Offload], results: Results, progress: Callable[[str], None]
    ) -> bool:
        """Add the figures: llama-bench's with the first of `offloads`, and the server's with each.

        A program that fails leaves a notice and the others still run; the result is then False.
        """
        work = replace(work, contexts=self.contexts)
        runs = {LLAMA_BENCH: partial(self._bench, work, offloads[0], results)}
        for offload, depth in product(offloads, self.depths):
            runs[f"{offload.server} at depth {depth}"] = partial(self._serve, work, offload, results, depth)
        if self.depths and os.path.exists(SYSTEM_CONFIG):
            results.notices.append(
                f"{SYSTEM_CONFIG} exists, and {LLAMA_SERVER} takes defaults from it, so its figures may not be those "
                "of llama.cpp's own defaults: move the file away for a clean baseline"
            )
        notices = len(results.notices)
        for name, run in runs.items():
            progress(f"running {name}")
            try:
                run()
            except (LlamaFailed, OSError, subprocess.TimeoutExpired) as error:
                results.notices.append(f"no figures from {name}: {error}")
            except (ValueError, LookupError, TypeError) as error:
                results.notices.append(f"no figures from {name}: cannot read its output ({error!r})")
        return len(results.notices) == notices

    def _command(self, name: str, offload: Offload) -> list[str]:
        layers = "999" if self.device.is_gpu else "0"
        command = [str(self.folder.absolute() / name), "-m", str(self.model)]
        return [*command, "-ngl", layers, "-fa", "on", "-ub", "2048", *offload.flags]

    def _environment(self) -> dict[str, str]:
        """Only our GPU, the build's own libraries, and no settings from the user's shell or config.ini."""
        environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("LLAMA_", "GGML_")) or key == "GGML_BACKEND_PATH"
        }
        environment["XDG_CONFIG_HOME"] = os.devnull
        libraries = [str(self.folder.absolute()), environment.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
        gpu = self.device.name.partition(":")[2]
        if gpu and (visible := environment.get("CUDA_VISIBLE_DEVICES")):
            gpu = visible.split(",")[int(gpu)]
        return environment | {"CUDA_VISIBLE_DEVICES": gpu}

    def _bench(self, work: Workload, offload: Offload, results: Results) -> None:
        """llama-bench crosses its tests with its depths, so prefill goes with depth 0 and the rest is a second run."""
        deep = [context for context in work.contexts if context]
        runs = [(work.prefill, work.tokens if 0 in work.contexts else 0, [0]), (0, work.tokens, deep)]
        for prompt, tokens, depths in runs:
            if not (prompt or tokens) or not depths:
                continue
            flags = ["-p", str(prompt), "-n", str(tokens), "-d", ",".join(map(str, depths)), "-r", str(work.repeats)]
            command = [*self._command(LLAMA_BENCH, offload), *flags, "-o", "json"]
            done = subprocess.run(command, env=self._environment(), capture_output=True, timeout=BENCH_SECONDS)
            if done.returncode:
                raise LlamaFailed.with_log(f"it ended with code {done.returncode}", done.stderr)
            for test in json.loads(done.stdout):
                results.versions["llama.cpp"] = f"{test['build_commit']} {test['backends']}"
                rate = Figure.of(map(_rate, test["samples_ts"]))
                if test["n_gen"]:
                    results.decode.append(Decode(LLAMA_BENCH, int(test["n_depth"]), 0, rate))
                else:
                    results.prefill.append(Prefill(LLAMA_BENCH, int(test["n_prompt"]), 0, rate))

    def _serve(self, work: Workload, offload: Offload, results: Results, depth: int) -> None:
        ctx = work.longest + work.tokens + depth + 8
        command = [*self._command(LLAMA_SERVER, offload), "-c", str(ctx), "-np", "1"]
        command += ["--fit", "off", "--cache-ram", "0", "--no-webui", "--offline"]
        if depth:
            command += ["--spec-type", "draft-mtp", "--spec-draft-n-max", str(depth), "--spec-draft-p-min", "0"]
            command += ["-md", str(self.draft)] if self.draft else []
        with serving(command, self._environment()) as server:
            server.timings(work.prompt(work.prefill), work.tokens)  # warm-up
            for length in work.lengths:
                _complete(server, offload.server, work, length, depth, results)


def _complete(server: Server, name: str, work: Workload, length: int, depth: int, results: Results) -> None:
    """Each request gives a sample of prefill and one of decode. Its first token comes with the prompt."""
    tokens = work.tokens + 1 if length in work.contexts else 1
    prompts = (work.prompt(length, 0 if length else repeat) for repeat in work.prefill_repeats(length))
    timings = [server.timings(prompt, tokens) for prompt in prompts]
    if length:
        rate = Figure.of(_rate(each["prompt_per_second"]) for each in timings)
        results.prefill.append(Prefill(name, length, depth, rate))
    if length in work.contexts:
        drafted, accepted = (sum(each.get(key, 0) for each in timings) for key in ("draft_n", "draft_n_accepted"))
        if depth and not drafted:
            raise LlamaFailed("it made no drafts")
        rate = Figure.of(_rate(each["predicted_per_second"]) for each in timings)
        results.decode.append(Decode(name, length, depth, rate, drafted=drafted, accepted=accepted))


def _rate(value: float) -> float:
    if not 0 < value < float("inf"):
        raise ValueError(f"{value} tokens/s")
    return value
