"""The time to trace Mamba, linear-attention and MoE models at 32k tokens, and ten times the layers.

    python3 dev python benchmarks/coverage_speed.py --data ../shared

Each figure is CPU time over Llama-3.1-8B's for the same job. Every job runs in a fresh fork, with imports done.
"""

import argparse
import gc
import json
import os
import tempfile
from pathlib import Path

import transformers

import llmmem
from coverage_sets import cases_of, is_quantized

DENSE = "meta-llama--Llama-3.1-8B"
REAL = [
    "meta-llama--Llama-3.1-70B",  # a dense model as deep as the largest below
    "state-spaces--mamba-2.8b-hf",
    "nvidia--Nemotron-H-56B-Base-8K",
    "Qwen--Qwen3-Next-80B-A3B-Instruct",
    "Qwen--Qwen3.5-27B",
    "mistralai--Mixtral-8x7B-v0.1",
    "openai--gpt-oss-20b",
    "deepseek-ai--DeepSeek-V3",
    "zai-org--GLM-4.5",
]
DEFAULTS = ["mamba2", "kimi_linear", "minimax", "rwkv", "xlstm", "recurrent_gemma"]
JOBS = {"summary": llmmem.summary, "train": llmmem.estimate_training, "infer": llmmem.estimate_inference}


def seconds(job: str, folder: str, **flags: object) -> float:
    getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])
    if job == "train" and is_quantized(Path(folder)):
        flags["set"] = {"quantization_config": None}
    gc.freeze()
    if not (child := os.fork()):
        status = 1
        try:
            with tempfile.TemporaryDirectory() as cache:
                os.environ["LLMMEM_CACHE_DIR"] = cache
                status = JOBS[job](folder, sequence_length=32_768, **flags).failure is not None
        finally:
            os._exit(status)
    _, status, usage = os.wait4(child, 0)
    return float("nan") if status else usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds configs/")
    parser.add_argument("names", nargs="*", help="only the rows that hold one of these words")
    options = parser.parse_args()
    gc.set_threshold(1_000_000)  # as the llmmem program does
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LLMMEM_CACHE_DIR"] = str(Path(scratch, ".cache"))
        cases = cases_of("configs", options.data) + cases_of("causal")
        wanted = [DENSE, *REAL, *DEFAULTS]
        folders = {case.name: case.reference(Path(scratch)) for case in cases if case.name in wanted}
        for job in JOBS.values():
            job(folders[DENSE], sequence_length=8, num_layers=1)
        dense = {job: sorted(seconds(job, folders[DENSE]) for _ in range(3))[1] for job in JOBS}
        print(f"{'':36}", *(f"{job:>8}" for job in JOBS))
        print(f"{'Llama-3.1-8B, seconds':36}", *(f"{dense[job]:8.2f}" for job in JOBS))
        rows = {name: (folders[name], {}) for name in wanted[1:]}
        rows["Llama-3.1-8B with 320 layers"] = folders[DENSE], {"num_layers": 320}
        for name, (folder, flags) in rows.items():
            if not options.names or any(word in name for word in options.names):
                ratios = [seconds(job, folder, **flags) / dense[job] for job in JOBS]
                print(f"{name:36}", *(f"{ratio:8.1f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
