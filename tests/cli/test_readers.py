"""Files as people save them."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image

import camber
from camber.cli.image_folder import find_images, match_classes, open_image
from camber.cli.text_file import read_texts

lines = st.lists(st.text("ab é中😀,\u2028\t", min_size=1).map(lambda s: f"{s}."), min_size=1)


@given(
    lines,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n", "\n\n", " \n \n"]),
    st.sampled_from([("a.txt", False), ("a.JSONL", True), ("a.txt", True)]),
)
def test_encodings_and_line_ends_change_nothing(tmp_path, texts, encoding, end, form):
    name, is_json = form
    rows = [json.dumps({"id": 1, "text": t}, ensure_ascii=False) if is_json else t for t in texts]
    (tmp_path / name).write_bytes((end + end.join(rows) + end).encode(encoding))
    assert [text for _, text in read_texts(tmp_path / name)] == texts


def test_lines_keep_their_numbers(tmp_path):
    (tmp_path / "a").write_text('{"body": "x\\ny"}\n\n{"body": " "}\n"z"\n')
    assert read_texts(tmp_path / "a", "body") == [(1, "x\ny"), (4, "z")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \r\n", "holds no text"),
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2, is not valid UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "UTF-16 without"),
        ("a.txt", gzip.compress(b"one", mtime=0), "compressed"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2, is not JSON"),
        ("a.json", b'[\n{"text": "a"}\n]', "one whole object on each line"),
        ("a.jsonl", b'{"body": "a"}', r"only \['body'\]. Choose one with --field"),
        ("a.jsonl", b'{"text": null}', "holds null"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(camber.CamberError, match=cause):
        read_texts(tmp_path / name)


def test_stray_files_are_left_out_and_named(pets):
    clean, notes = find_images(pets)
    assert ([name for _, name in clean], notes) == (["Cat"] * 3 + ["dog"] * 2, [])
    for stray in ("dog/Thumbs.db", "dog/._d.png", ".cache/a.png", "__MACOSX/a.png", "cover.png"):
        (pets / stray).parent.mkdir(exist_ok=True)
        (pets / stray).write_text("not an image")
    images, (note,) = find_images(pets)
    assert images == clean
    assert note.endswith("cover.png, dog/Thumbs.db")


def test_images_open_as_a_viewer_shows_them(tmp_path):
    grey = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "alpha.png")
    for path in tmp_path.iterdir():
        assert np.array_equal(open_image(path, "RGB"), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("folders", "labels", "expected"),
    [
        (["Tabby_Cat", "dog"], ["dog", "fox", "tabby, tabby cat"], [2, 0]),
        (["1", "2"], ["2", "1"], [1, 0]),
        (["10", "2"], [f"LABEL_{i}" for i in range(11)], [10, 2]),
        (["cat", "dog"], ["LABEL_0", "LABEL_1"], [0, 1]),
        (["n01440764", "n01443537"], ["tench", "goldfish"], [0, 1]),
    ],
)
def test_folders_find_their_classes(folders, labels, expected):
    classes, _ = match_classes(folders, dict(enumerate(labels)))
    assert [classes[name] for name in folders] == expected


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        (["chat", "chien"], ["dog", "cat"]),
        (["crane"], ["crane", "crane"]),
        (["cat"], ["LABEL_0", "LABEL_1"]),
        (["1", "2"], ["cat", "dog"]),
    ],
)
def test_classes_are_not_guessed(folders, labels):
    with pytest.raises(camber.CamberError, match="Name each folder"):
        match_classes(folders, dict(enumerate(labels)))
