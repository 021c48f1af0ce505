"""Reads a folder of images that has one subfolder per class."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from camber.base.errors import CamberError
from camber.report.wording import counted

_EXTENSIONS = frozenset({
    ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff",
    ".webp",
})  # fmt: skip
_WHITE_IS_ZERO = 0  # TIFF's code


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _visible_files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise CamberError(f"Cannot read the folder {error.filename}: {error.strerror}.") from error

    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        yield from (Path(root, name) for name in sorted(names) if not _is_hidden(name))


def find_images(folder: Path) -> tuple[list[tuple[Path, str]], list[str]]:
    """Each image with the name of its class, and a note on the files that were left out."""
    images, strays = [], []
    for path in _visible_files(folder):
        inner = path.relative_to(folder)
        if len(inner.parts) > 1 and path.suffix.lower() in _EXTENSIONS:
            images.append((path, inner.parts[0]))
        else:
            strays.append(inner.as_posix())
    if not images:
        raise CamberError(
            f"{folder} has no images in subfolders. Give each class one, as in {folder}/cat/1.jpg."
        )
    if not strays:
        return images, []
    shown = ", ".join(strays[:3]) + (", …" if len(strays) > 3 else "")
    return images, [
        f"Left out {counted(len(strays), 'file')} with no image extension or no class: {shown}"
    ]


def open_image(path: Path, mode: str) -> Image.Image:
    """The image as a viewer shows it on white, in the mode `"RGB"` or `"L"`."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):
                image = _to_eight_bits(image, file)
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise CamberError(
            f"Cannot read {path} as an image: {error}. Replace or remove it."
        ) from error


def _to_eight_bits(image: Image.Image, file: Image.Image) -> Image.Image:
    """Scales a grey image of more than 8 bits by its range. `convert` would clip it to white."""
    # Pillow opens a deep PGM as 32-bit integers, which it has scaled to 16 bits.
    if not (image.mode.startswith("I;16") or (image.mode == "I" and file.format == "PPM")):
        raise ValueError("its signed or 32-bit values have no fixed range")
    tags, values = getattr(file, "tag_v2", {}), np.asarray(image)
    brightness = values / (2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        brightness = 1 - brightness  # Pillow inverts only images of up to 8 bits
    if "transparency" in image.info:
        brightness[values == image.info["transparency"]] = 1
    return Image.fromarray(np.round(255 * brightness).astype(np.uint8))


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def match_classes(names: list[str], labels: Mapping[int, str]) -> tuple[dict[str, int], list[str]]:
    """The model's class for each folder name, and a note if it rests on their order alone."""
    found = {name: _candidates(name, labels) for name in names}
    if not any(found.values()) and all(name.isdecimal() for name in names):
        found = {name: [int(name)] if int(name) in labels else [] for name in names}
    if all(len(indices) == 1 for indices in found.values()):
        return {name: indices[0] for name, indices in found.items()}, []
    nameless = all(label == f"LABEL_{index}" for index, label in labels.items())
    imagenet = all(re.fullmatch(r"n\d{8}", name) for name in names)
    if len(names) == len(labels) and (nameless or imagenet):
        note = "The folders, in sorted order, were taken as the model's classes 0, 1, 2, …"
        return {name: index for index, name in enumerate(sorted(names))}, [note]
    name, indices = next((n, indices) for n, indices in found.items() if len(indices) != 1)
    problem = f"fits the classes {indices}" if indices else "is none of the model's classes"
    known = ", ".join(map(repr, list(labels.values())[:5])) + (", …" if len(labels) > 5 else "")
    raise CamberError(
        f"The folder {name!r} {problem}. Name each folder after one class ({known}), or all after "
        f"their indices, 0 to {len(labels) - 1}."
    )


def _candidates(name: str, labels: Mapping[int, str]) -> list[int]:
    """The classes with this very name, or else with it among their comma-separated synonyms."""
    return [index for index, label in labels.items() if label == name] or [
        index
        for index, label in labels.items()
        if _plain(name) in map(_plain, [label, *label.split(",")])
    ]
