"""The time of a training estimate, imports aside: against torch's MemTracker, and as the job grows.

python3 dev python benchmarks/trace_speed.py --data ../shared
"""

import argparse
import gc
import resource
import time
from pathlib import Path

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import llmmem

TOKENS = 8192


def seconds(function, *args, **kwargs) -> float:
    gc.collect()
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def with_mem_tracker(folder: str) -> None:
    """The same two steps, as MemTracker's own example takes them."""
    with FakeTensorMode():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).train()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        tokens = torch.ones(1, TOKENS, dtype=torch.long)
        tracker = MemTracker()
        tracker.track_external(model, optimizer, tokens)
        with tracker:
            for _ in range(2):
                model(tokens, labels=tokens, use_cache=False).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                tracker.reset_mod_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds configs/")
    folder = str(parser.parse_args().data / "configs" / "models" / "meta-llama--Llama-3.1-8B")
    gc.set_threshold(1_000_000)  # as the llmmem program does; MemTracker gets the same

    def estimate(**flags) -> float:
        flags = {"sequence_length": TOKENS, "gpu": "h100-80gb", "optimizer_impl": "foreach"} | flags
        return seconds(llmmem.estimate_training, folder, **flags)

    estimate(sequence_length=8, set={"num_hidden_layers": 1, "hidden_size": 64})  # imports
    base, memory = estimate(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    large = estimate(batch_size=64, sequence_length=16 * TOKENS)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / memory
    print(f"Llama-3.1-8B at {TOKENS} tokens: {base:.2f} s")
    print(f"1,024 times the tokens: {large / base:.2f} times the time, {growth:.2f} times the peak memory")
    for flags in ({"zero_stage": 3}, {"fsdp": 2}, {"tp": 2, "pp": 4, "framework": "megatron"}):
        few, many = (min(estimate(num_gpus=count, **flags) for _ in range(3)) for count in (8, 16384))
        print(f"16,384 GPUs against 8, with {flags}: {many / few:.2f} times the time")
    theirs = seconds(with_mem_tracker, folder)
    print(f"MemTracker: {theirs:.1f} s, {theirs / base:.1f} times llmmem's")


if __name__ == "__main__":
    main()
