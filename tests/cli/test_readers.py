"""Files as people save them."""

import csv
import gzip
import io
import json
import struct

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
    assert read_texts(tmp_path / "a", "body") == [("line 1", "x\ny"), ("line 4", "z")]
    (tmp_path / "a").write_text('id,body\n1,"x\ny"\n,\n2,z\n')
    assert read_texts(tmp_path / "a", "body") == [("line 2", "x\ny"), ("line 5", "z")]


TEXTS = ["a, b; c", '"Hi," she said', "two\nlines", "NA", "007", "tab\there", "x" * 200_000]


@pytest.mark.parametrize("above", ["", "Export of May\n\n", "sep=;\n"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("header", [["id", "text", "label"], ["Text"]])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t")])
def test_tables(tmp_path, name, delimiter, header, quoting, above):
    if delimiter == ";" and len(header) == 1:
        quoting = csv.QUOTE_ALL  # one column does not show which delimiter its writer had in mind
    file = io.StringIO()
    rows = [[i, text, "x"] if len(header) > 1 else [text] for i, text in enumerate(TEXTS)]
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    (tmp_path / name).write_bytes((above + file.getvalue()).encode("utf-8-sig"))
    assert [text for _, text in read_texts(tmp_path / name)] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", json.dumps([{"text": "a"}, {"text": "b"}], indent=2), ["a", "b"]),
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.txt", '[{"text": "a"}, {"text": "b"}]', ["a", "b"]),
        ("a.json", '{\n "text": "a"\n}\n{\n "text": "b"\n}', ["a", "b"]),
        ("a.txt", "id,text\n1,a\nid,text\n2,b", ["a", "b"]),
        ("a.csv", 'id, text\n1, "a, b"', ["a, b"]),
        ("a.tsv", 'id\ttext\n1\t"a" b\n2\tc', ['"a" b', "c"]),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"', ['"a', 'b"']),
        ("a.txt", "text\n[1] a, text, b", ["text", "[1] a, text, b"]),
    ],
)
def test_other_forms(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert [text for _, text in read_texts(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \r\n", "holds no text"),
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2, is not valid UTF-8"),
        ("a.txt", gzip.compress(b"one", mtime=0), "compressed"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2, is not JSON"),
        ("a.json", b'[{"text": "a"}, {"text": 3}]', "item 2, key 'text', holds 3"),
        ("a.csv", b"id;body\n1;a", r"\['id', 'body'\]. Choose a column with --field"),
        ("a.csv", b"id,text\n1,a, b", "line 2, has 3 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b', "line 2, has a misplaced quote"),
        ("a.csv", b"text,text\na,b", "several columns"),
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


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_transparency_is_shown_on_white(tmp_path, mode):
    black = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 51]]]))
    black.save(tmp_path / "rgba.png")
    black.convert("LA").save(tmp_path / "la.png")
    palette = Image.fromarray(np.uint8([[0, 1, 2]]))
    palette.putpalette([0, 0, 0, 0, 0, 0, 204, 204, 204])
    palette.save(tmp_path / "palette.png", transparency=0)
    Image.fromarray(np.uint16([[9, 0, 204 * 257]])).save(tmp_path / "deep.png", transparency=9)
    for path in tmp_path.iterdir():
        assert np.asarray(open_image(path, mode).convert("L")).tolist() == [[255, 0, 204]], path


def tiff(data, bits, photometric):
    """One row of four grey pixels."""
    tags = {256: 4, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 1, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    start = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    return start + data + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    "content",
    [
        tiff(bytes.fromhex("000555aaafff"), 12, 1),
        tiff(bytes.fromhex("ffffaaaa55550000"), 16, 0),
        tiff(bytes.fromhex("ffaa5500"), 8, 0),
        b"P5 4 1 65535\n" + bytes.fromhex("00005555aaaaffff"),
        b"P5 4 1 1023\n" + struct.pack(">4H", 0, 341, 682, 1023),
    ],
    ids=["12 bits", "white is zero", "white is zero, 8 bits", "16-bit PGM", "10-bit PGM"],
)
def test_grey_levels_follow_the_file_s_range(tmp_path, content):
    (tmp_path / "image").write_bytes(content)
    assert np.asarray(open_image(tmp_path / "image", "L")).tolist() == [[0, 85, 170, 255]]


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
