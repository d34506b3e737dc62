"""`llmmem summary` against `accelerate estimate-memory`, and its memory beyond the imports.

python3 dev python benchmarks/summary_speed.py --data ../shared [--rounds 3] [MODEL ...]
"""

import argparse
import sys
from pathlib import Path

from timing import PROGRAMS, side_by_side

MODELS = [
    "meta-llama/Llama-3.1-8B",
    "meta-llama/Llama-3.1-405B",
    "deepseek-ai/DeepSeek-V3",
    "Qwen/Qwen3-Next-80B-A3B-Instruct",
    "Qwen/Qwen3.5-27B",
    "state-spaces/mamba-2.8b-hf",
    "openai/whisper-large-v3",
]
# accelerate asks the Hub whether a name exists, even a local folder's. That question is all that is skipped.
ACCELERATE = """
import sys, types
from accelerate.commands import accelerate_cli, estimate
estimate.verify_on_hub = lambda *_, **__: types.SimpleNamespace(config={})
sys.argv[:1] = ["accelerate", "estimate-memory"]
accelerate_cli.main()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds configs/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    folders = arguments.data / "configs" / "models"
    for name in arguments.models:
        folder = folders / name.replace("/", "--")
        rival = [sys.executable, "-c", ACCELERATE, folder, "--library_name", "transformers"]
        if not folder.is_dir():
            folder, rival = (
                name,
                [
                    PROGRAMS / "accelerate",
                    "estimate-memory",
                    name,
                    "--library_name",
                    "timm" if "timm/" in name else "transformers",
                ],
            )
        ours, theirs = side_by_side([[PROGRAMS / "llmmem", "summary", folder], rival], arguments.rounds)
        ratio = f"{ours.seconds / theirs.seconds:.2f} times accelerate's" if theirs else "accelerate fails on it"
        print(f"{name}: {ours.seconds:.1f} s, {ratio}", flush=True)
    # With the llmmem program's garbage collection and quick exit, since tearing down touches more pages.
    imports = [
        sys.executable,
        "-c",
        "import gc, os; gc.set_threshold(10**6); import transformers.models.llama.modeling_llama; os._exit(0)",
    ]
    ours, bare = side_by_side([[PROGRAMS / "llmmem", "summary", folders / "meta-llama--Llama-3.1-405B"], imports], 1)
    print(f"Llama-3.1-405B: {(ours.peak_bytes - bare.peak_bytes) / 2**20:.0f} MiB beyond importing transformers' Llama")


if __name__ == "__main__":
    main()
