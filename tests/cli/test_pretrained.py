"""`camber report --hf`, against the models' own losses."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.cli.inputs import LINES


def test_text_gives_the_loss_per_token(report, language_model):
    found = report("--hf", language_model, "--text", "lines.txt", "--batch-size", 3)
    model = transformers.AutoModelForCausalLM.from_pretrained(language_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(language_model)
    rows = [tokenizer(line, return_tensors="pt").input_ids for line in LINES if " " in line]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    assert found["loss"] == pytest.approx(total / sum(ids.numel() - 1 for ids in rows), rel=1e-5)
    assert found["notes"] == ["Left out 1 text of fewer than two tokens."]
    assert found["unavailable"] == {}
    shown = {s["preview"]["name"]: s["preview"]["text"] for s in found["top_samples"]}
    assert shown == {f"line {n}": line for n, line in enumerate(LINES, 1) if " " in line}


def test_a_decoder_that_does_not_shift_its_labels(report, language_model, work):
    tokenizer = transformers.AutoTokenizer.from_pretrained(language_model)
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    model = transformers.BartForCausalLM(
        transformers.BartConfig(vocab_size=len(tokenizer), **sizes)
    )
    for part in (model.eval(), tokenizer):
        part.save_pretrained(work / "bart")
    (work / "one.txt").write_text(LINES[0])
    found = report("--hf", work / "bart", "--text", "one.txt", "--params", "*final_layer_norm*")
    ids = tokenizer(LINES[0], return_tensors="pt").input_ids
    loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_long_line_becomes_several_samples(report, language_model, work):
    (work / "long.txt").write_text(LINES[0])
    options = ["--max-length", 3, "--samples", 2, "--params", "transformer.ln_f"]
    found = report("--hf", language_model, "--text", "long.txt", *options)
    texts = {sample["preview"]["text"] for sample in found["top_samples"]}
    assert texts == {"the cat sat", "sat on the"}
    assert "--samples takes more" in found["notes"][0]


def test_images_take_the_models_own_classes(report, image_model, pets):
    found = report("--hf", image_model, "--images", pets, "--params", "classifier")
    model = transformers.AutoModelForImageClassification.from_pretrained(image_model)
    assert found["samples"] == len(found["top_samples"]) == 5
    for sample in found["top_samples"]:
        name = sample["preview"]["name"]
        pixels = torch.tensor(np.array(Image.open(pets / name))).permute(2, 0, 1) / 127.5 - 1
        loss = model(pixels[None], labels=torch.tensor([2 if name.startswith("Cat") else 0])).loss
        assert sample["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_mistakes_give_one_line(mistake, language_model, image_model, pets, work):
    text = ["--text", "lines.txt"]
    assert "Cannot load the causal language model" in mistake("--hf", image_model, *text)
    assert "Cannot load the causal language model" in mistake("--hf", pets, *text)
    assert "16 positions" in mistake("--hf", language_model, *text, "--max-length", 17)
    assert "no images in subfolders" in mistake("--hf", image_model, "--images", pets / "dog")
    (pets / "dog" / "broken.jpg").write_text("<html>")
    assert "broken.jpg as an image" in mistake("--hf", image_model, "--images", pets)


@pytest.mark.parametrize(
    ("kind", "cause"), [("BertForMaskedLM", "later tokens"), ("BertModel", "would be random")]
)
def test_a_model_that_only_loads_as_causal_is_refused(mistake, language_model, capsys, kind, cause):
    shutil.copytree(language_model, "bert")
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    getattr(transformers, kind)(config).save_pretrained("bert")
    capsys.readouterr()
    assert cause in mistake("--hf", "bert", "--text", "lines.txt")
