"""The sets of models that `coverage.py` goes through."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import llmmem

SETS = ("configs", "causal", "other", "timm", "torchvision", "unseen")
PER_KIND = 20
HELD_OUT = 6  # more of each kind, for the set `unseen`: run it to judge the input rules, never to write them
# transformers' own tables of classes by task
KINDS = {
    "encoder": ["MASKED_LM"],
    "encoder-decoder": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "vision": [
        "IMAGE_CLASSIFICATION",
        "OBJECT_DETECTION",
        "SEMANTIC_SEGMENTATION",
        "DEPTH_ESTIMATION",
        "VIDEO_CLASSIFICATION",
    ],
    "audio": ["SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION"],
    "vision-language": ["IMAGE_TEXT_TO_TEXT", "ZERO_SHOT_IMAGE_CLASSIFICATION"],
}


@dataclass(frozen=True)
class Case:
    set: str
    name: str
    architecture: str | None = None
    """For a transformers type, the class to build from its default config."""
    folder: Path | None = None
    fields: dict = field(default_factory=dict)
    """Changes to the default config."""

    def reference(self, scratch: Path) -> str:
        """What a user would type."""
        if not self.architecture:
            return str(self.folder or self.name)
        folder = scratch / self.name
        folder.mkdir(exist_ok=True)
        config = {"model_type": self.name, "architectures": [self.architecture], **self.fields}
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    def results(self, scratch: Path) -> Iterator[tuple[str, object]]:
        """Yield each job's result. Every setting but the batch is the default, so models are at full size."""
        model = self.reference(scratch)
        flags = {"batch_size": 2, "library_name": self.set if self.set in ("timm", "torchvision") else None}
        yield "summary", llmmem.summary(model, **flags)
        adapters = {"lora_rank": 8} if self.folder and is_quantized(self.folder) else {}
        yield "train", llmmem.estimate_training(model, gpu="h100-80gb", **adapters, **flags)
        yield "infer", llmmem.estimate_inference(model, gpu="h100-80gb", new_tokens=2, **flags)


def is_quantized(folder: Path) -> bool:
    """Such weights cannot be trained, except through adapters."""
    return "quantization_config" in json.loads((folder / "config.json").read_text())


def shuffled(names: Iterable[str]) -> list[str]:
    """An order that nobody chose, and that a library's new models disturb little."""
    return sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())


def _classes(task: str) -> dict[str, str]:
    from transformers.models.auto import modeling_auto

    table = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    return {name: found if isinstance(found, str) else found[0] for name, found in table.items()}


def _other_types(name: str, start: int, stop: int) -> list[Case]:
    taken, cases = set(_classes("CAUSAL_LM")), []
    for tasks in KINDS.values():
        classes = {name: found for task in reversed(tasks) for name, found in _classes(task).items()}
        ordered = shuffled(set(classes) - taken)
        taken.update(ordered[:PER_KIND])
        cases += [Case(name, model_type, classes[model_type]) for model_type in ordered[start:stop]]
    return cases


def cases_of(name: str, data: Path | None = None) -> list[Case]:
    if name == "torchvision":
        from torchvision.models import list_models

        return [Case(name, model) for model in list_models()]
    if name == "timm":
        import timm

        return [Case(name, shuffled(timm.list_models(module=family))[0]) for family in timm.list_modules()]
    if name == "configs":
        folders = sorted((data / "configs" / "models").iterdir()) if data else []
        return [Case(name, folder.name, folder=folder) for folder in folders]
    if name == "causal":
        return [Case(name, model_type, found) for model_type, found in _classes("CAUSAL_LM").items()]
    return _other_types(name, *((0, PER_KIND) if name == "other" else (PER_KIND, PER_KIND + HELD_OUT)))
