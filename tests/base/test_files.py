"""`save` replaces a file by a good one, or not at all."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import camber

KILLED = """
import os, signal, sys
import camber
if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
camber.save(sys.argv[1], 2)
"""


@pytest.fixture
def path(tmp_path):
    camber.save(tmp_path / "result", 1)
    return tmp_path / "result"


def kill_a_save(path, kind):
    assert subprocess.run([sys.executable, "-c", KILLED, path, kind]).returncode == -signal.SIGKILL
    assert camber.load(path) == 1


def test_a_killed_save_leaves_nothing_where_files_can_be_nameless(path):
    try:
        os.close(os.open(path.parent, os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        pytest.skip("this file system has no nameless files")
    kill_a_save(path, "nameless")
    assert os.listdir(path.parent) == [path.name]


def test_elsewhere_the_next_save_removes_what_it_left(path):
    kill_a_save(path, "named")
    assert len(os.listdir(path.parent)) == 2
    camber.save(path.with_name("other"), 3)
    assert sorted(os.listdir(path.parent)) == ["other", path.name]


def test_a_save_in_progress_is_left_alone(path, monkeypatch):
    replace = os.replace

    def after_another_save(source, target):
        monkeypatch.setattr(os, "replace", replace)
        camber.save(path, 2)
        replace(source, target)

    monkeypatch.setattr(os, "replace", after_another_save)
    camber.save(path, 3)
    assert camber.load(path) == 3


def test_a_file_system_without_links(path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    camber.save(path, np.arange(5))
    assert camber.load(path).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_plain_values_beyond_the_header_limit_of_safetensors(path):
    value = {"text": "λ" * 17_000_000, "array": [0.1, np.float32(2)]}
    camber.save(path, [value, np.arange(3.0)])
    found, array = camber.load(path)
    assert path.stat().st_size > 10**8
    assert found == value
    assert array.tolist() == [0, 1, 2]


def containing_itself():
    value = []
    value.append(value)
    return value


class HashableDict(dict):
    __hash__ = object.__hash__


@pytest.mark.parametrize(
    "build",
    [
        containing_itself,
        lambda: 10**5000,
        lambda: {HashableDict(): 1},
        lambda: np.ma.masked_equal([1, 2], 2),
    ],
)
def test_what_could_not_be_loaded_is_refused_before_writing(path, build):
    with pytest.raises(camber.CamberError):
        camber.save(path, build())
    assert camber.load(path) == 1
    assert os.listdir(path.parent) == [path.name]
