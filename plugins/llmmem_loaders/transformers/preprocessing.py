"""Feeding real text, images and audio to a transformers model, through what was saved with it."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from llmmem import EmptyModel, InputError, Inputs, ModelSettings, one_line
from llmmem_loaders.transformers.inputs import InputMaker

Preprocessor = EmptyModel.Preprocessor

_NO_LIMIT = 10**9  # a tokenizer with no limit states a huge one


def preprocessors(model: Any, module: Any) -> list[Preprocessor]:
    maker = InputMaker(model, module)
    main = module.main_input_name
    if main in ("input_features", "input_values"):
        return [_audio(maker)]
    if "input_ids" not in maker.accepts or ("pixel_values" in main and not hasattr(module, "get_text_features")):
        return [_image(maker, "__call__")] if "pixel_values" in maker.accepts else []
    # A model with two towers runs one at a time.
    text = _text(maker, "get_text_features" if hasattr(module, "get_text_features") else "__call__")
    return [text, _image(maker, "get_image_features")] if hasattr(module, "get_image_features") else [text]


def _saved(model: Any, auto_class: Any, what: str) -> Any:
    options, source = model.settings[ModelSettings], model.checkpoint
    try:
        return auto_class.from_pretrained(
            source.location,
            revision=source.revision or "main",
            cache_dir=options.cache_dir,
            trust_remote_code=options.trust_remote_code,
        )
    except Exception as error:
        raise InputError(
            f"The {what} of {model.name} could not be loaded ({one_line(error)}). "
            "Save it beside the model with save_pretrained()."
        ) from error


def _inputs(maker: InputMaker, encoded: Mapping[str, Any]) -> Inputs:
    kwargs = {name: value for name, value in encoded.items() if name in maker.accepts}
    if "use_cache" in maker.accepts:
        kwargs["use_cache"] = False
    if maker.is_encoder_decoder:
        starts = (getattr(maker.config, key, None) for key in ("decoder_start_token_id", "bos_token_id"))
        start = next((token for token in starts if token is not None), 0)
        kwargs["decoder_input_ids"] = torch.full((len(next(iter(encoded.values()))), 1), start)
        maker.model.assume("The decoder is given its start token alone.")
    return Inputs((), kwargs)


def _text(maker: InputMaker, method: str) -> Preprocessor:
    tokenizer = _saved(maker.model, transformers.AutoTokenizer, "tokenizer")
    # With no files to read, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise InputError(f"{maker.model.name} has no tokenizer. Save it beside the model with save_pretrained().")
    tokenizer.padding_side = "right"  # on the left, padding would move the real tokens' positions
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    if getattr(maker.config, "pad_token_id", 0) is None:
        maker.config.pad_token_id = tokenizer.pad_token_id  # classifiers look for it

    def prepare(texts: list[str], length: int | None) -> tuple[Inputs, torch.Tensor]:
        encoded = tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_attention_mask=True)
        tensors = {name: torch.tensor(value) for name, value in encoded.items()}
        return _inputs(maker, tensors), tensors["attention_mask"]

    def lengths(texts: list[str]) -> list[int]:
        encoded = tokenizer(texts, verbose=False, return_attention_mask=False, return_token_type_ids=False)
        return [len(tokens) for tokens in encoded["input_ids"]]

    limit = min(maker.position_limit()[0] or _NO_LIMIT, tokenizer.model_max_length)
    return Preprocessor("text", prepare, lengths, limit if limit < _NO_LIMIT else None, method=method)


def _image(maker: InputMaker, method: str) -> Preprocessor:
    loaded: list[Any] = []  # at first use: a model that also takes text may have been saved without one

    def prepare(images: list[Any], length: int | None) -> tuple[Inputs, None]:
        if not loaded:
            loaded.append(_saved(maker.model, transformers.AutoImageProcessor, "image processor"))
        mode = "L" if getattr(maker.config, "num_channels", 3) == 1 else "RGB"
        encoded = loaded[0]([image.convert(mode) for image in images], return_tensors="pt")
        return _inputs(maker, encoded) if method == "__call__" else Inputs((), dict(encoded)), None

    return Preprocessor("image", prepare, method=method)


def _audio(maker: InputMaker) -> Preprocessor:
    extractor = _saved(maker.model, transformers.AutoFeatureExtractor, "feature extractor")
    options = {"sampling_rate": extractor.sampling_rate, "return_tensors": "pt"}

    def features(clips: list[Any], length: int | None) -> tuple[Inputs, torch.Tensor | None]:
        if any(len(clip) > getattr(extractor, "n_samples", len(clip)) for clip in clips):
            maker.model.assume(f"Clips are cut to {extractor.n_samples / extractor.sampling_rate:g} seconds.")
        encoded = extractor(clips, return_attention_mask=True, **options)
        return _inputs(maker, encoded), encoded.get("attention_mask")

    def waveforms(clips: list[Any], length: int | None) -> tuple[Inputs, torch.Tensor]:
        encoded = extractor(clips, padding="max_length", truncation=True, max_length=length, **options)
        ends = torch.tensor([len(clip) for clip in clips])
        return _inputs(maker, encoded), torch.arange(length or 0) < ends[:, None]

    if getattr(extractor, "feature_size", 1) > 1 or hasattr(extractor, "num_mel_bins"):
        return Preprocessor("audio", features, sampling_rate=extractor.sampling_rate)
    return Preprocessor("audio", waveforms, lambda clips: list(map(len, clips)), sampling_rate=extractor.sampling_rate)
