"""Objectives for Hugging Face models: a language model on text, and a classifier on images."""

import itertools
import random
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from camber.base.errors import CamberError
from camber.cli.arguments import BATCH_SIZE, MAX_LENGTH, SAMPLES
from camber.cli.image_folder import find_images, match_classes, open_image
from camber.cli.text_file import Text, read_texts
from camber.objective.losses.causal import own_loss_shifts
from camber.objective.objective import Objective
from camber.report.findings import Preview
from camber.report.subject import Subject, thumbnail
from camber.report.wording import counted
from camber.runtime import ranks


class _Window(NamedTuple):
    """The tokens of a text from `start` on. `number` is the text's position in the file."""

    number: int
    start: int
    tokens: list[int]


@dataclass(frozen=True)
class Corpus:
    """The samples of a file or a folder. Each function takes their positions.

    Attributes:
        name: That of the file or the folder.
        batch: Makes a batch for the model.
        pieces: For a text, the characters of each token.
    """

    name: str
    count: int
    batch: Callable[[Sequence[int]], dict[str, Tensor]]
    preview: Callable[[int], Preview]
    notes: list[str]
    pieces: Callable[[int], list[str]] | None = None


class Pretrained(NamedTuple):
    """A model that returns its own loss, and a corpus for each file or folder."""

    title: str
    model: nn.Module
    corpora: list[Corpus]


def load(options: Namespace, sources: Sequence[tuple[Path, int | None]]) -> Pretrained:
    """The model of `--hf`. Each source is a path, and how many samples to draw from it, or all."""
    read = _language_model if options.text is not None else _classifier
    model, corpora = read(options, sources)
    return Pretrained(f"{_short_name(options.hf)} on {corpora[0].name}", model, corpora)


def subject(options: Namespace, group: Any) -> Subject:
    """What `camber report` measures."""
    source = options.text or options.images, options.samples or SAMPLES
    title, model, (corpus,) = load(options, [source])
    own = range(ranks.rank(group), corpus.count, ranks.world_size(group))
    size = options.batch_size or BATCH_SIZE
    data = [corpus.batch(own[start : start + size]) for start in range(0, len(own), size)]
    objective = Objective(model, data=data, single_batch=False, group=group)
    return Subject(title, objective, lambda index: corpus.preview(own[index]), corpus.notes)


def _language_model(
    options: Namespace, sources: Sequence[tuple[Path, int | None]]
) -> tuple[nn.Module, list[Corpus]]:
    files = [read_texts(path, options.field) for path, _ in sources]
    model = _load_model("AutoModelForCausalLM", "causal language model", options.hf)
    tokenizer = _load("AutoTokenizer", "tokenizer", options.hf)
    _require_causal(model, options.hf)
    positions = getattr(model.config, "max_position_embeddings", None) or MAX_LENGTH
    length = options.max_length or min(MAX_LENGTH, positions)
    if length > getattr(model.config, "max_position_embeddings", length):
        raise CamberError(f"The model has {positions} positions. Lower --max-length to that.")
    corpora = [
        _text_corpus(options, texts, *source, model, tokenizer, length)
        for texts, source in zip(files, sources, strict=True)
    ]
    return model, corpora


def _text_corpus(
    options: Namespace,
    texts: list[Text],
    path: Path,
    most: int | None,
    model: nn.Module,
    tokenizer: Any,
    length: int,
) -> Corpus:
    shuffled = [(number, found.text) for number, found in enumerate(texts)]
    random.Random(options.seed or 0).shuffle(shuffled)
    short: list[int] = []
    stream = _windows(shuffled, tokenizer, length, short)
    chosen, notes = sorted(itertools.islice(stream, most)), []
    if not chosen:
        raise CamberError(
            f"The tokenizer of {options.hf} finds no text in {path} with two tokens or "
            "more, so there is nothing to predict."
        )
    if short:
        notes.append(f"Left out {counted(len(short), 'text')} of fewer than two tokens.")
    if next(stream, None) is not None:
        notes.append(_subset_note(len(chosen), counted(len(texts), "text")))

    def preview(index: int) -> Preview:
        number, start, tokens = chosen[index]
        name = texts[number].place + (f", from token {start}" if start else "")
        return Preview(name, tokenizer.decode(tokens))

    def pieces(index: int) -> list[str]:
        number, start, tokens = chosen[index]
        if not tokenizer.is_fast:
            return [tokenizer.decode([token]) for token in tokens]
        # Offsets give the text as it was written, also where a token is a part of a character.
        text = texts[number].text
        spans = tokenizer(text, verbose=False, return_offsets_mapping=True)["offset_mapping"]
        ends = list(itertools.accumulate((end for _, end in spans), max, initial=0))
        return [text[ends[i] : ends[i + 1]] for i in range(start, start + len(tokens))]

    shifts = own_loss_shifts(model, torch.tensor(chosen[0].tokens))

    def batch(indices: Sequence[int]) -> dict[str, Tensor]:
        return _padded([chosen[index] for index in indices], model_shifts=shifts)

    return Corpus(path.name, len(chosen), batch, preview, notes, pieces)


def _windows(
    texts: list[tuple[int, str]], tokenizer: Any, length: int, short: list[int]
) -> Iterator[_Window]:
    """Windows overlap by one token, so that each token but a text's first is predicted once."""
    for number, text in texts:
        tokens = tokenizer(text, verbose=False)["input_ids"]
        if len(tokens) < 2:
            short.append(number)
        for start in range(0, len(tokens) - 1, length - 1):
            yield _Window(number, start, tokens[start : start + length])


def _padded(windows: list[_Window], *, model_shifts: bool) -> dict[str, Tensor]:
    """A decoder such as BART's wants each next token as the label. Most models shift themselves."""
    rows = [torch.tensor(window.tokens) for window in windows]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    mask = (labels >= 0).long()
    targets = labels if model_shifts else F.pad(labels[:, 1:], (0, 1), value=-100)
    return {"input_ids": labels * mask, "attention_mask": mask, "labels": targets}


def _require_causal(model: Any, name: str) -> None:
    """An encoder such as BERT also loads as a causal model, and then sees what it must predict."""
    with torch.no_grad():
        first, second = (model(input_ids=torch.tensor([[1, t]])).logits[0, 0] for t in (2, 3))
    if (first - second).abs().max() > 1e-5 * first.abs().max():
        raise CamberError(
            f"{name} is no causal language model: its predictions depend on later tokens. Build "
            "its objective in a function, and run camber report file.py:function."
        )


def _classifier(
    options: Namespace, sources: Sequence[tuple[Path, int | None]]
) -> tuple[nn.Module, list[Corpus]]:
    folders = [find_images(path) for path, _ in sources]
    model = _load_model("AutoModelForImageClassification", "image classifier", options.hf)
    processor = _load("AutoImageProcessor", "image processor", options.hf)
    kind = getattr(model.config, "problem_type", None)
    if kind not in (None, "single_label_classification") or model.config.num_labels < 2:
        raise CamberError(
            f"{options.hf} does not choose one of several classes. Build its objective in a "
            "function, and run camber report file.py:function."
        )
    names = sorted({name for images, _ in folders for _, name in images})
    classes, remarks = match_classes(names, model.config.id2label)
    mode = "L" if getattr(model.config, "num_channels", 3) == 1 else "RGB"

    def corpus(
        images: list[tuple[Path, str]], notes: list[str], folder: Path, most: int | None
    ) -> Corpus:
        if most is not None and most < len(images):
            notes = [*notes, _subset_note(most, counted(len(images), "image"))]
            images = sorted(random.Random(options.seed or 0).sample(images, most))

        def batch(indices: Sequence[int]) -> dict[str, Tensor]:
            part = [images[index] for index in indices]
            inputs = processor([open_image(path, mode) for path, _ in part], return_tensors="pt")
            return {**inputs, "labels": torch.tensor([classes[name] for _, name in part])}

        def preview(index: int) -> Preview:
            path, name = images[index]
            label = f"class {classes[name]}: {model.config.id2label[classes[name]]}"
            picture = thumbnail(open_image(path, mode))
            return Preview(path.relative_to(folder).as_posix(), label, picture)

        return Corpus(folder.resolve().name, len(images), batch, preview, notes)

    folders[0][1].extend(remarks)
    corpora = [corpus(*found, *source) for found, source in zip(folders, sources, strict=True)]
    return model, corpora


def _subset_note(count: int, whole: str) -> str:
    return f"This covers {counted(count, 'sample')}, drawn from {whole}. --samples takes more."


def _short_name(name: str) -> str:
    return Path(name).resolve().name if Path(name).is_dir() else name


def _load_model(loader: str, what: str, name: str) -> Any:
    model, loading = _load(loader, what, name, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(loading["missing_keys"]):
        raise CamberError(
            f"{name} is no complete {what}: it has no weights for {', '.join(missing[:3])}"
            f"{', …' if len(missing) > 3 else ''}, which would be random. Choose a trained one."
        )
    model.config.use_cache = False
    return model.eval()


def _load(loader: str, what: str, name: str, **options: Any) -> Any:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise CamberError(f"There is no folder {name}. --hf takes a model's folder or its name.")
    try:
        import transformers
    except ImportError as error:
        raise CamberError("--hf needs the transformers package. Install camber[hf].") from error
    transformers.logging.set_verbosity_error()
    if Path(name).is_dir() or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # no download, or no one to watch it
    try:
        return getattr(transformers, loader).from_pretrained(
            name, trust_remote_code=False, **options
        )
    except (ImportError, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CamberError(f"Cannot load the {what} {name}: {cause}") from error
