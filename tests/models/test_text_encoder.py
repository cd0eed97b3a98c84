import logging
import random
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from support import STUDY, config, make_folder, refusal, train
from torch.nn import functional as F

from semalign.config.keys import TEMPLATES
from semalign.methods.semalign import SemAlign
from semalign.methods.semalign.prototypes import text_prototypes
from semalign.models.prompts import class_prompts
from semalign.models.text_encoder import class_embeddings
from semalign.setup.build import build_backbone
from semalign.utils.files import cached_json, json_digest
from semalign.utils.fingerprints import fingerprint

PROMPTS = {"cat": ["a cat.", "art of the small cat."], "dog": ["a dog."]}


def test_clip_gives_the_normalised_mean_of_its_raw_projected_outputs(tiny_clip):
    folder, model, tokenizer = tiny_clip

    def embed(prompt):
        output = model.get_text_features(**tokenizer(prompt, return_tensors="pt"))
        return getattr(output, "pooler_output", output)[0]

    expected = torch.stack([sum(map(embed, prompts)) for prompts in PROMPTS.values()])
    assert torch.allclose(class_embeddings(str(folder), PROMPTS), F.normalize(expected), atol=1e-6)


@pytest.fixture
def tiny_siglip(tmp_path):
    """Its tokenizer keeps upper case, as SigLIP 2's does."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, SiglipConfig, SiglipModel

    words = ["<pad>", "<unk>", ".", "a", "dog", "horse", "A", "Dog"]
    splitter = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>")
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = SiglipModel(SiglipConfig(text_config=small, vision_config=small | {"image_size": 32})).eval()
    model.save_pretrained(tmp_path / "siglip")
    tokenizer.save_pretrained(tmp_path / "siglip")
    return str(tmp_path / "siglip"), model, tokenizer


def test_siglip_gives_the_text_that_it_compares_with_images(tiny_siglip):
    """Its prompts are in lower case and padded to its full length, and the padding is not masked."""
    folder, model, tokenizer = tiny_siglip
    assert tokenizer("A Dog.")["input_ids"] != tokenizer("a dog.")["input_ids"]
    ids = tokenizer(["a dog.", "a horse."], padding="max_length", max_length=64, return_tensors="pt")["input_ids"]
    expected = model(input_ids=ids, pixel_values=torch.zeros(1, 3, 32, 32)).text_embeds
    ours = class_embeddings(folder, {"dog": ["A Dog."], "horse": ["a horse."]})
    assert torch.allclose(ours, expected, atol=1e-6)


def test_the_embeddings_of_upper_case_that_an_earlier_release_cached_are_not_used(tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    folder = tiny_siglip[0]
    cached_json(
        "text", json_digest([fingerprint(folder), [["A Dog."]]], 32), lambda: {"embeddings": [[1.0]], "cut": [False]}
    )
    upper, lower = (class_embeddings(folder, {"dog": [prompt]}) for prompt in ("A Dog.", "a dog."))
    assert torch.equal(upper, lower)


@pytest.mark.slow
def test_text_is_encoded_once_and_a_cold_cache_changes_no_result(tiny_clip, images, tmp_path, said, monkeypatch):
    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    changes = {"TRAINER.SEMALIGN.PROTOTYPES": "text", "TRAINER.SEMALIGN.TEXT_ENCODER": tiny_clip[0]}
    cold, warm = (train(images, tmp_path / name, changes) for name in ("cold", "warm"))
    assert said().count("Encoding the class prompts") == 1
    assert cold["history"][-1]["loss"] == warm["history"][-1]["loss"]
    assert cold["text_encoder"].startswith(f"{tiny_clip[0].name} (sha256:")


def test_truncated_prompts_get_a_warning(tiny_clip, said):
    class_embeddings(str(tiny_clip[0]), PROMPTS | {"fox": ["a fox " * 100]})
    assert "The text of fox is too long" in said()


def test_openais_package(tmp_path):
    clip = pytest.importorskip("clip", reason="OpenAI's clip package is not on PYTHONPATH")
    torch.manual_seed(0)
    model = clip.model.CLIP(12, 32, 1, 64, 16, 77, 49408, 64, 1, 1).half().float()
    torch.jit.trace(model, (torch.zeros(1, 3, 32, 32), clip.tokenize("a")), check_trace=False).save(tmp_path / "a.pt")
    expected = torch.stack([model.encode_text(clip.tokenize(prompts)).mean(0) for prompts in PROMPTS.values()])
    assert torch.allclose(class_embeddings(str(tmp_path / "a.pt"), PROMPTS), F.normalize(expected), atol=1e-5)


@pytest.fixture
def minilm():
    """The id of a real sentence encoder. Only the hub's own client runs here, so no fault in SemAlign can skip."""
    model = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer_files = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.txt"]
    for name in ["config.json", "model.safetensors", *tokenizer_files]:
        try:
            hf_hub_download(model, name)
        except Exception as error:  # the network's errors differ between the client's versions
            pytest.skip(f"the hub cannot serve {name} of {model}: {type(error).__name__}")
    return model


@pytest.mark.slow
def test_a_real_sentence_encoder_embeds_similar_classes_close_together(minilm):
    rows = class_embeddings(minilm, class_prompts(["dog", "puppy", "guitar"], TEMPLATES, ""))
    assert rows.shape == (3, 384)
    assert rows[0] @ rows[1] > rows[0] @ rows[2] + 0.2


def test_an_encoder_that_cannot_be_loaded_is_refused(tmp_path, monkeypatch):
    assert "TRAINER.SEMALIGN.TEXT_ENCODER to a local folder" in refusal(text_prototypes, str(tmp_path), PROMPTS)
    np.save(tmp_path / "rows.npy", np.ones((3, 4)))
    assert "for each of 2 classes" in refusal(class_embeddings, str(tmp_path / "rows.npy"), PROMPTS)
    monkeypatch.setitem(sys.modules, "clip", None)
    assert "needs OpenAI's clip package" in refusal(class_embeddings, "ViT-B/16", PROMPTS)


def test_names_become_words_and_uninformative_ones_get_a_warning(said):
    prompts = class_prompts(["Alarm_Clock", "7", "n02084071", "alarm clock"], ["a {}."], "", "Give better text.")
    assert (prompts["Alarm_Clock"], prompts["7"]) == (["a alarm clock."], ["a digit seven."])
    warnings = said()
    assert "little to a text encoder: n02084071. Give better text" in warnings
    assert "Alarm_Clock and alarm clock give the same prompts" in warnings


def test_descriptions(tmp_path):
    file = tmp_path / "descriptions.yaml"
    file.write_text("007: a scratch\nno:\n  - a dent\n  - une bosse\n")
    expected = {"007": ["a scratch"], "no": ["a dent", "une bosse"], "ok": ["the ok"]}
    assert class_prompts(list(expected), ["the {}"], str(file)) == expected
    assert "Unknown class '007'" in refusal(class_prompts, ["no", "ok"], ["{}"], str(file))


def test_shuffled_and_random_prototypes(tmp_path):
    np.save(tmp_path / "rows.npy", np.eye(5))

    def prototypes(kind):
        changes = {"TRAINER.SEMALIGN.PROTOTYPES": kind, "TRAINER.SEMALIGN.TEXT_ENCODER": tmp_path / "rows.npy"}
        cfg = config("", changes)
        return SemAlign(build_backbone(cfg), list("vwxyz"), cfg).prototypes.embeddings

    assert torch.equal(prototypes("text"), torch.eye(5))
    assert (prototypes("shuffled").trace(), prototypes("shuffled").sum(0).tolist()) == (0, [1] * 5)
    assert torch.allclose(prototypes("random") @ prototypes("random").T, torch.eye(5), atol=1e-6)


@pytest.mark.slow
def test_names_that_the_encoder_cannot_tell_apart_are_refused(tiny_clip, tmp_path):
    root = make_folder(tmp_path / "images", classes=["猫", "鸭", "fox"])
    changes = {"TRAINER.SEMALIGN.PROTOTYPES": "text", "TRAINER.SEMALIGN.TEXT_ENCODER": tiny_clip[0]}
    assert "cannot tell the classes 猫, 鸭 apart" in refusal(train, root, tmp_path / "run", changes)
    (tmp_path / "words.yaml").write_text("猫: a cat\n鸭: a duck", encoding="utf-8")
    assert train(root, tmp_path / "run", changes | {"TRAINER.SEMALIGN.DESCRIPTIONS": tmp_path / "words.yaml"})


@pytest.mark.slow
def test_training_leaves_the_callers_generators_and_logging_as_they_were(tiny_clip, images, tmp_path, monkeypatch):
    import transformers

    import semalign.api  # now, since a library that it imports draws a random number

    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        logs = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
        return generators, logs, logging.root.level, list(logging.root.handlers), torch.get_num_threads()

    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    changes = {"TRAINER.SEMALIGN.PROTOTYPES": "text", "TRAINER.SEMALIGN.TEXT_ENCODER": tiny_clip[0]}
    before = state()
    semalign.train(images, tmp_path / "run", settings=STUDY | changes).predict(images / "d")
    too_small = {"DATALOADER.TRAIN_X.BATCH_SIZE": 2, "DATALOADER.TRAIN_X.SAMPLER": "SeqDomainSampler"}
    refusal(semalign.train, images, tmp_path / "other", settings=STUDY | too_small)
    assert state() == before
