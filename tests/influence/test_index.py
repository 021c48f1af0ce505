"""The index: its projections, its files, and builds that are cut short."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import camber
from camber import CamberError
from tests.influence.references import damped, expected_scores, query_gradients
from tests.reference import Problem, assert_near, cut

ROOT = Path(__file__).parents[2]
SIZES = (3, 4, 1, 4, 2)


def make():
    """A problem without random numbers, as the stored index belongs to its weights."""

    def waves(*shape):
        return (
            (torch.arange(torch.Size(shape).numel()).square() % 23 / 16 - 0.7).view(shape).double()
        )

    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    for parameter in model.parameters():
        parameter.data = waves(*parameter.shape)
    return Problem(model, nn.CrossEntropyLoss(), (waves(14, 4), torch.arange(14) % 3))


class Interrupted:
    """Batches that call `stop` before batch 3, once it is set."""

    stop = None

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        for index, batch in enumerate(self.batches):
            if index == 3 and self.stop:
                self.stop()
            yield batch


def build(problem, folder, stop=None, curvature=None, sizes=SIZES, damping=0.1, **options):
    source = Interrupted(cut(problem.batch, *sizes))
    train = camber.Objective(problem.model, problem.loss, source, micro_batch=2)
    influence = camber.Influence(train, curvature or camber.KFLR(), damping)
    source.stop = stop
    return influence.index(folder, **{"shard": 3, **options})


def interrupt():
    raise KeyboardInterrupt


def exact(problem):
    K = camber.collect(problem.objective(), camber.KFLR())
    return expected_scores(problem, damped(K.to_dense(), 0.1))


def test_scores_are_those_within_the_leading_eigenvectors(tmp_path):
    problem = make()
    train = problem.objective(params="0.weight")
    K = camber.collect(train, camber.KFLR())
    basis = torch.kron(*(torch.linalg.eigh(f).eigenvectors[:, -2:].contiguous() for f in K.factors))
    inverse = basis @ torch.linalg.inv(damped(basis.T @ K.to_dense() @ basis, 0.1)) @ basis.T
    expected = query_gradients(problem)[:, :20] @ inverse @ problem.sample_gradients[:, :20].T / 14
    index = camber.Influence(train, K, 0.1).index(tmp_path, rank=2)
    assert (len(index), index.features, index.rank) == (14, 4, 2)
    assert_near(camber.load_index(tmp_path).scores(problem.objective(6, 8)), expected)
    assert_near(index.top(problem.objective(), 2, False).values, expected.topk(2, 1, False).values)


@pytest.mark.parametrize("curvature", [None, camber.DiagGGN()], ids=repr)
def test_random_projections_keep_inner_products(curvature, tmp_path):
    model, x = nn.Linear(200, 100).double(), torch.randn(6, 200).double()
    train = camber.Objective(model, nn.CrossEntropyLoss(), (x, torch.arange(6)))
    influence = camber.Influence(train, curvature)
    scores = influence.scores(train)
    assert_near(influence.index(tmp_path / "whole", rank=200).scores(train), scores)
    assert_near(influence.index(tmp_path / "small", rank=90).scores(train), scores, 0.35)


def test_a_build_goes_on_from_its_last_shard(tmp_path):
    problem = make()
    with pytest.raises(KeyboardInterrupt):
        build(problem, tmp_path, interrupt)
    with pytest.raises(CamberError, match="not complete"):
        camber.load_index(tmp_path)
    written = {path: path.stat().st_ino for path in tmp_path.glob("shard-*")}
    assert len(written) == 2
    assert_near(build(problem, tmp_path).scores(problem.objective()), exact(problem))
    assert_near(build(problem, tmp_path).scores(problem.objective()), exact(problem))
    assert all(path.stat().st_ino == inode for path, inode in written.items())


@pytest.mark.slow
def test_a_killed_build_resumes(tmp_path):
    code = (
        "import os, sys; from tests.influence.test_index import build, make; "
        "build(make(), sys.argv[1], lambda: os.kill(os.getpid(), 9))"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT)
    assert done.returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("shard-*"))) == 2
    problem = make()
    assert_near(build(problem, tmp_path).scores(problem.objective()), exact(problem))


@pytest.mark.parametrize("damage", ["truncated", "missing", "foreign"])
def test_a_bad_shard_is_never_read_and_is_written_again(damage, tmp_path):
    problem, folder = make(), tmp_path / "index"
    index, shard = build(problem, folder), folder / "shard-000-000001.safetensors"
    if damage == "truncated":
        shard.write_bytes(shard.read_bytes()[:-8])
    elif damage == "missing":
        shard.unlink()
    else:
        shutil.copy(build(problem, tmp_path / "other").folder / shard.name, shard)
    with pytest.raises(CamberError, match=shard.name):
        index.scores(problem.objective())
    assert_near(build(problem, folder).scores(problem.objective()), exact(problem))


@pytest.mark.parametrize("is_complete", [False, True])
def test_a_build_with_other_settings_is_refused(is_complete, tmp_path):
    problem = make()
    try:
        build(problem, tmp_path, None if is_complete else interrupt)
    except KeyboardInterrupt:
        assert not is_complete
    relabelled, summed, trained = make(), make(), make()
    relabelled.batch[1][5] += -1
    summed.loss = nn.CrossEntropyLoss(reduction="sum")
    trained.model[0].bias.data[0] += 1e-9
    for message, other, options in (
        ("rank", problem, {"rank": 3}),
        ("damping", problem, {"damping": None}),
        ("curvature", problem, {"curvature": camber.KFAC()}),
        ("other batches", problem, {"sizes": (3, 2, 3, 6)}),
        ("other data", relabelled, {}),
        ("another loss", summed, {}),
        ("weights", trained, {}),
    ):
        with pytest.raises(CamberError, match=message):
            build(other, tmp_path, **options)
    with pytest.raises(CamberError, match="other weights"):
        build(problem, tmp_path).scores(trained.objective())


@pytest.mark.parametrize("count", [4, 6])
def test_more_or_less_data_is_refused(count, tmp_path):
    problem = make()
    for copies in (5, count):
        train = camber.Objective(
            problem.model, problem.loss, (problem.batch for _ in range(copies))
        )
        influence = camber.Influence(train, None)
        if copies == 5:
            assert len(influence.index(tmp_path)) == 70
    with pytest.raises(CamberError, match="other data"):
        influence.index(tmp_path)


def test_folders_that_hold_no_index_are_refused(tmp_path):
    problem = make()
    (tmp_path / "notes.txt").touch()
    with pytest.raises(CamberError, match="no index"):
        camber.load_index(tmp_path)
    with pytest.raises(CamberError, match=r"holds notes\.txt"):
        build(problem, tmp_path)
    with pytest.raises(CamberError, match="Cannot write"):
        build(problem, tmp_path / "notes.txt")
    with pytest.raises(CamberError, match="needs the training data"):
        build(problem, tmp_path, curvature=camber.GGN(problem.objective()))
    camber.save(tmp_path / "index.safetensors", {"index_format": 2})
    with pytest.raises(CamberError, match="newer"):
        camber.load_index(tmp_path)


def test_an_index_of_format_1_loads():
    problem, index = make(), camber.load_index(ROOT / "tests/fixtures/index-1")
    assert_near(index.scores(problem.objective()), exact(problem))
