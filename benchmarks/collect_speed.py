"""collect_activations against a hand-written hook loop, and its peak memory at ten times the rows.

python3 dev python benchmarks/collect_speed.py [--rows 128] [--repeats 3] [--only speed|memory]

Both sides load the model, read the same data and write the same last layer. Exits with 1 if a target is missed.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image

from llmmem.collect import collect_activations

TEXT_MODEL, TEXT_LAYER = "sentence-transformers/all-MiniLM-L6-v2", "encoder.layer.5"
IMAGE_MODEL, IMAGE_LAYER = "timm/resnet18.a1_in1k", "layer4"
BATCH = 32
WORDS = ["the", "model", "reads", "a", "short", "line", "about", "rivers", "and", "old", "stone", "bridges"]
PEAK = """
import sys
from llmmem.collect import collect_activations
collect_activations(*sys.argv[1:4], batch_size=int(sys.argv[4]), output_directory=sys.argv[5], gpus=-1)
with open("/proc/self/status") as status:  # ru_maxrss would start from the parent's size
    print(next(line.split()[1] for line in status if line.startswith("VmHWM")))
"""


def make_texts(folder: Path, rows: int) -> Path:
    draw = random.Random(0)
    lines = [" ".join(draw.choices(WORDS, k=8 + row % 23)) for row in range(rows)]
    (folder / f"{rows}.csv").write_text("\n".join(["text", *lines]))
    return folder / f"{rows}.csv"


def make_images(folder: Path, rows: int) -> Path:
    (folder / "images").mkdir()
    for row in range(rows):
        pixels = np.random.default_rng(row).integers(0, 256, (256, 320, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"{row:06}.jpg")
    return folder / "images"


def hook(model: torch.nn.Module, layer: str) -> list[np.ndarray]:
    kept = []
    model.eval().get_submodule(layer).register_forward_hook(lambda _, __, output: kept.append(output.numpy().copy()))
    return kept


@torch.no_grad()
def texts_by_hand(table: Path, file: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    model = transformers.AutoModel.from_pretrained(TEXT_MODEL)
    kept = hook(model, TEXT_LAYER)
    texts = [row["text"] for row in csv.DictReader(table.read_text().splitlines())]
    encoded = tokenizer(texts, padding=True, return_tensors="pt")
    for start in range(0, len(texts), BATCH):
        model(**{name: value[start : start + BATCH] for name, value in encoded.items()})
    np.save(file, np.concatenate(kept))


@torch.no_grad()
def images_by_hand(folder: Path, file: Path) -> None:
    model = timm.create_model(f"hf-hub:{IMAGE_MODEL}", pretrained=True)
    kept = hook(model, IMAGE_LAYER)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(folder.iterdir())
    for start in range(0, len(paths), BATCH):
        model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths[start : start + BATCH]]))
    np.save(file, np.concatenate(kept))


def throughput(model: str, layer: str, data: Path, by_hand, folder: Path, repeats: int) -> float:
    """The sides take turns and the best of each counts, which leaves out first imports and downloads."""
    theirs, ours = [], []
    for _ in range(repeats):
        started = time.perf_counter()
        by_hand(data, folder / "by_hand.npy")
        between = time.perf_counter()
        paths = collect_activations(model, data, layer, batch_size=BATCH, output_directory=folder / "out", gpus=-1)
        theirs.append(between - started)
        ours.append(time.perf_counter() - between)
    difference = np.abs(np.load(paths[0]) - np.load(folder / "by_hand.npy")).max()
    ratio = min(theirs) / min(ours)
    print(f"{model}: {min(theirs):.2f} s by hand, {min(ours):.2f} s by llmmem: {ratio:.2f}x (target: 0.9 or more)")
    print(f"  largest difference in the values: {difference:.1e}", flush=True)
    return ratio


def memory_growth(folder: Path, rows: int) -> float:
    peaks = []
    for count in (rows, 10 * rows):
        words = [TEXT_MODEL, make_texts(folder, count), TEXT_LAYER, str(BATCH), folder / "out"]
        peaks.append(int(subprocess.check_output([sys.executable, "-c", PEAK, *words])))
        size = (folder / "out" / f"{TEXT_LAYER}.npy").stat().st_size
        print(f"{count:,} rows: peak {peaks[-1] / 2**10:.0f} MiB, for an output of {size / 2**20:.0f} MiB")
    print(f"peak memory at ten times the rows: {peaks[1] / peaks[0]:.3f}x (target: 1.1 or less)")
    return peaks[1] / peaks[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128, help="images, and half the texts")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    met = []
    with tempfile.TemporaryDirectory() as name:
        folder, rows, repeats = Path(name), options.rows, options.repeats
        if options.only != "memory":
            texts, images = make_texts(folder, 2 * rows), make_images(folder, rows)
            met.append(throughput(TEXT_MODEL, TEXT_LAYER, texts, texts_by_hand, folder, repeats) >= 0.9)
            met.append(throughput(IMAGE_MODEL, IMAGE_LAYER, images, images_by_hand, folder, repeats) >= 0.9)
        if options.only != "speed" and sys.platform == "linux":
            met.append(memory_growth(folder, 2 * rows) <= 1.1)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
