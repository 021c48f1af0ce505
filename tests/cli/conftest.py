import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from camber.cli import main
from tests.cli.inputs import LINES, SCRIPT


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A working folder that holds `problem.py` and `lines.txt`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "problem.py").write_text(SCRIPT)
    (tmp_path / "lines.txt").write_text("\n".join(LINES))
    yield tmp_path
    sys.modules.pop("problem", None)


@pytest.fixture
def report(work, capsys):
    """Runs `camber report` and gives its JSON."""

    def run(*arguments):
        status = main(["report", "--effort", "low", "--traceback", *map(str, arguments)])
        assert status == 0
        assert "Largest eigenvalues" in capsys.readouterr().out
        return json.loads((work / "camber-report" / "report.json").read_text())

    return run


@pytest.fixture
def mistake(work, capsys):
    """Runs a `camber report` that must fail, and gives its one line."""

    def run(*arguments):
        try:
            status = main(["report", "--quiet", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        out, error = capsys.readouterr()
        assert status in (1, 2)
        assert (out, error.count("\n")) == ("", 1)
        assert error.startswith("camber: error: ")
        return error

    return run


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    import tokenizers
    import transformers

    words = ["[UNK]", *sorted({word for line in LINES for word in line.split()})]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder = tmp_path_factory.mktemp("gpt")
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=len(words), n_positions=16, n_embd=8, n_layer=1, n_head=2, initializer_range=0.3
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        image_size=8,
        patch_size=4,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        initializer_range=0.3,
        id2label={0: "dog", 1: "bird", 2: "tabby, cat"},
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def pets(work):
    """Five images of the model's size, in two of its three classes."""
    generator = np.random.default_rng(0)
    for name in ("Cat/a.png", "Cat/B.PNG", "Cat/more/c.bmp", "dog/d.png", "dog/é.png"):
        path = work / "pets" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)
    return work / "pets"
