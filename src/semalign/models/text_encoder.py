"""Embed class prompts with a frozen text encoder. The embeddings are computed once and cached on disk."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from semalign.errors import SemAlignError, first_line, join_names
from semalign.models.pretrained.hub import WEIGHT_FILES, first_file, is_local, model_file, read_model_json
from semalign.models.pretrained.weights import refuse_damaged_download
from semalign.utils.files import cached_json, json_digest
from semalign.utils.fingerprints import fingerprint
from semalign.utils.log import logger

_OPENAI_NAMES = ("RN50", "RN101", "RN50x4", "RN50x16", "RN50x64", "ViT-B/32", "ViT-B/16", "ViT-L/14", "ViT-L/14@336px")
_WEIGHT_INDEXES = tuple(f"{name}.index.json" for name in WEIGHT_FILES)  # these list the files of sharded weights
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model", "spm.model")

Encoded = tuple[Tensor, bool]  # the mean of a class's raw embeddings, and whether a prompt was truncated


def class_embeddings(
    encoder: str, prompts: Mapping[str, Sequence[str]], *, key: str = "TEXT_ENCODER", advice: str = ""
) -> Tensor:
    """Return one text embedding for each class: the mean of its prompts' embeddings, scaled to unit length.

    Args:
        encoder: A Hugging Face id or folder, an OpenAI `clip` name or `.pt` file, or a `.npy` file of embeddings.
        prompts: The prompts of each class, in the order of the labels.
        key: The config key that names the encoder, for error messages.
        advice: A sentence to end the warning about truncated prompts with.

    Returns:
        The embeddings, (classes, text width), on the CPU.

    Raises:
        SemAlignError: The encoder cannot be downloaded or loaded, or the `.npy` file does not fit the classes.
    """
    if encoder.endswith(".npy"):
        return F.normalize(_read_embeddings(Path(encoder).expanduser(), len(prompts), key), dim=1)

    def encode() -> dict[str, Any]:
        rows, cut = zip(*_encode(encoder, list(prompts.values()), key), strict=True)
        return {"embeddings": torch.stack(rows).tolist(), "cut": cut}

    inputs: list[object] = [fingerprint(encoder), list(prompts.values())]
    if any(text != text.lower() for texts in prompts.values() for text in texts):
        # Change the cache key, because earlier releases cached wrong SigLIP embeddings of text with capitals.
        inputs.append("lower case for SigLIP")
    stored = cached_json("text", json_digest(inputs, 32), encode)
    if too_long := [name for name, was_cut in zip(prompts, stored["cut"], strict=True) if was_cut]:
        logger.warning(f"The text of {join_names(too_long)} is too long for {encoder}, and was truncated. {advice}")
    return F.normalize(torch.tensor(stored["embeddings"]), dim=1)


def indistinguishable_classes(embeddings: Tensor, class_names: Sequence[str]) -> list[str]:
    """Return the classes whose embedding equals another's, as happens when the encoder knows none of their words."""
    unit = F.normalize(embeddings.cpu().double(), dim=1)
    has_duplicate = (unit @ unit.T > 1 - 1e-8).sum(1) > 1
    return [name for name, is_duplicate in zip(class_names, has_duplicate, strict=True) if is_duplicate]


def _read_embeddings(path: Path, classes: int, key: str) -> Tensor:
    try:
        rows = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        raise SemAlignError(f"{path} is missing or is not a .npy array. Check {key}.") from None
    if rows.ndim != 2 or len(rows) != classes or rows.dtype.kind not in "fiu":
        raise SemAlignError(
            f"{path} holds {rows.dtype} values of shape {rows.shape}, "
            f"but it needs one row of numbers for each of {classes} classes."
        )
    if not (np.isfinite(rows).all() and rows.any(1).all()):
        raise SemAlignError(f"{path} has a row that is zero or not finite. Compute the embeddings again.")
    return torch.from_numpy(rows.astype(np.float32))


def _encode(encoder: str, prompts: Sequence[Sequence[str]], key: str) -> list[Encoded]:
    logger.info(f"Encoding the class prompts with {encoder}")
    path = Path(encoder).expanduser()
    is_openai = encoder in _OPENAI_NAMES or path.suffix == ".pt"
    if is_openai and not importlib.util.find_spec("clip"):
        raise SemAlignError(
            f"{encoder} needs OpenAI's clip package (github.com/openai/CLIP). Install it, or set "
            f"{key} to a Hugging Face id such as openai/clip-vit-base-patch16."
        )
    encode = _encode_with_openai if is_openai else _encode_with_transformers
    if is_local(encoder):
        name = str(path)
    elif is_openai:
        name = encoder
    else:
        name = str(_download(encoder, key))
    try:
        # Building a model draws random numbers; a cold cache must not change the run.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return encode(name, prompts)
    except Exception as error:  # transformers and clip raise many kinds
        refuse_damaged_download(encoder)
        raise SemAlignError(
            f"Cannot load the text encoder {encoder}: {first_line(error)}.\n"
            f"Check the name, or set {key} to a local folder or a .npy file."
        ) from error


def _download(encoder: str, key: str) -> Path:
    """Download every file of a hub model that transformers reads, and return the folder that holds them."""
    # The cache has a folder for each revision. If the model has changed on the hub since some of its files were
    # cached, the first download moves on to the new revision, so the second round fetches those files again.
    _fetch_files(encoder, key)
    return _fetch_files(encoder, key)


def _fetch_files(encoder: str, key: str) -> Path:
    config = model_file(encoder, "config.json", key)
    weights = config and first_file(encoder, WEIGHT_FILES + _WEIGHT_INDEXES, key)
    if not weights:
        raise SemAlignError(
            f"The text encoder {encoder} has no {'weights' if config else 'config.json'} on Hugging Face.\n"
            f"Check the name, or set {key} to a local folder or a .npy file."
        )
    shards: set[str] = set()
    if weights.name in _WEIGHT_INDEXES:
        shards.update(read_model_json(encoder, weights.name, key)["weight_map"].values())
    for name in sorted(shards | _tokenizer_files(encoder, key)):
        model_file(encoder, name, key)
    return weights.parent


def _tokenizer_files(encoder: str, key: str) -> set[str]:
    """Return the tokenizer's file names. Only those that transformers asks for, so that its cache works offline."""
    import transformers

    names = {"tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"}
    has_tokenizer_json = model_file(encoder, "tokenizer.json", key) is not None
    class_name = read_model_json(encoder, "tokenizer_config.json", key).get("tokenizer_class") or ""
    if vocabulary := getattr(getattr(transformers, class_name, None), "vocab_files_names", None):
        names.update(vocabulary.values())  # some classes, such as SigLIP's, do not read tokenizer.json
    elif not has_tokenizer_json:
        names.update(_VOCABULARIES)
    return names if has_tokenizer_json else names | {"added_tokens.json"}


def _encode_with_openai(name: str, prompts: Sequence[Sequence[str]]) -> list[Encoded]:
    import clip

    model, _ = clip.load(name, device="cpu")
    tokens = [clip.tokenize(list(texts), truncate=True) for texts in prompts]
    return [(model.encode_text(each).mean(0), bool(each[:, -1].any())) for each in tokens]


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    from transformers import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@_quiet_transformers()
def _encode_with_transformers(folder: str, prompts: Sequence[Sequence[str]]) -> list[Encoded]:
    import transformers  # slow to import, and needed only on a cold cache

    options = {"local_files_only": True, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    is_clip_text_model = config.model_type == "clip_text_model"
    model_class = transformers.CLIPTextModelWithProjection if is_clip_text_model else transformers.AutoModel
    model = model_class.from_pretrained(folder, **options).float().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    max_length = min(tokenizer.model_max_length, getattr(config, "text_config", config).max_position_embeddings)
    # SigLIP pools the last position, and was trained on full-length padding without an attention mask.
    is_siglip = config.model_type.startswith("siglip")
    padding = "max_length" if is_siglip else "longest"
    encoded = []
    for class_texts in prompts:
        # SigLIP and SigLIP 2 were trained on lower case, but SigLIP 2's tokenizer does not convert to it.
        texts = [text.lower() if is_siglip else text for text in class_texts]
        tokens = tokenizer(texts, padding=padding, truncation=True, max_length=max_length, return_tensors="pt")
        ids, mask = tokens["input_ids"], tokens.get("attention_mask")
        if is_siglip:
            rows = getattr(model, "text_model", model)(ids).pooler_output
        elif config.model_type.startswith("clip"):
            rows = model.text_projection(model.text_model(ids, mask).pooler_output)
        else:  # a sentence encoder: the mean over its tokens
            rows = (model(ids, mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        encoded.append((rows.mean(0), any(len(whole) > max_length for whole in tokenizer(texts)["input_ids"])))
    return encoded
