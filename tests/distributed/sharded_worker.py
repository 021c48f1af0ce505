"""One rank of a sharded model. Each check compares with one unsharded process on all the data."""

import copy
import faulthandler
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import camber

LOSS = nn.CrossEntropyLoss()


def whole(result):
    if isinstance(result, dict):
        return torch.cat([whole(part).flatten() for part in result.values()])
    return result.full_tensor() if isinstance(result, DTensor) else result


def close(found, expected, tolerance=1e-9):
    found, expected = whole(found), whole(expected)
    assert (found - expected).norm() <= tolerance * expected.norm(), (found - expected).norm()


def dealt(batches):
    """Rank 0 gets one batch more than the others, and the last rank of three or more gets none."""
    rank, size = dist.get_rank(), dist.get_world_size()
    busy = size - 1 if size > 2 else size
    return batches[:1] * (rank == 0) + (batches[1:][rank::busy] if rank < busy else [])


class Branching(nn.Module):
    """Sizes that no number of ranks divides, a tied weight, and a layer that some batches skip."""

    def __init__(self):
        super().__init__()
        self.first, self.rare, self.tied = nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.norm, self.last, self.unused = nn.LayerNorm(7), nn.Linear(7, 3), nn.Linear(2, 1)
        self.double()

    def forward(self, x):
        hidden = self.first(x).tanh()
        if len(x) == 3:
            hidden = self.rare(hidden).sin()
        return self.last(self.norm(self.tied(self.tied(hidden).tanh())))


def small_problem(shard, **options):
    torch.manual_seed(0)
    plain = Branching()
    batches = [(torch.randn(n, 5).double(), torch.randint(3, (n,))) for n in (3, 5, 4, 6)]
    model = copy.deepcopy(plain)
    shard(model)
    return (
        camber.Objective(model, LOSS, dealt(batches), **options),
        camber.Objective(plain, LOSS, batches, **options),
    )


def by_layer(model, mesh=None):
    for layer in (model.first, model.rare, model.last):
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def vector_for(objective):
    generator = torch.Generator().manual_seed(1)
    chosen = objective.model.named_parameters()
    return {n: torch.randn(p.shape, generator=generator).to(p.dtype) for n, p in chosen}


def check_operators(ours, theirs, tolerance=1e-9):
    vector = vector_for(theirs)
    for kind in (camber.Hessian, camber.GGN, camber.EmpiricalFisher):
        found = kind(ours) @ vector
        close(found, kind(theirs) @ vector, tolerance)
    for name, parameter in ours.model.named_parameters():
        assert getattr(found[name], "placements", None) == getattr(parameter, "placements", None)


def check_quantities(ours, theirs, quantities, tolerance=1e-9):
    vector, found = vector_for(theirs), camber.collect(ours, *quantities)
    for mine, expected in zip(found, camber.collect(theirs, *quantities), strict=True):
        if hasattr(expected, "parts"):
            close(mine.inverse(0.1) @ vector, expected.inverse(0.1) @ vector, tolerance)
            close(mine.logdet(0.1), expected.logdet(0.1), tolerance)
            close((2 * mine).diagonal(), (2 * expected).diagonal(), tolerance)
            assert mine.local is None or len(mine.local.parts) < len(expected.parts)
        else:
            close(mine, expected, tolerance)


SUMMED = (camber.Loss(), camber.Gradient(), camber.Variance(), camber.ClippedGradient(0.5))
EVERYTHING = (
    *SUMMED,
    *(camber.GradientNoiseScale(), camber.SecondMoment(), camber.DiagGGN(), camber.DiagHessian()),
    *(camber.KFLR(), camber.KFLR(bias="joint"), camber.EKFAC(empirical=True, bias="joint")),
)


def every_result(folder):
    ours, theirs = small_problem(by_layer, penalty=lambda m: m.first.weight.square().sum().sqrt())
    check_operators(ours, theirs)
    check_quantities(ours, theirs, EVERYTHING)
    close(camber.collect(ours, camber.Gradient()), camber.collect(theirs, camber.Gradient()))
    norms = [sum(camber.collect(x, camber.SampleSquaredNorms()).values()) for x in (ours, theirs)]
    dist.all_reduce(total := norms[0].sum())
    close(total, norms[1].sum())
    vector, (J, K) = vector_for(theirs), map(camber.Jacobian, (ours, theirs))
    close((J.T @ J) @ vector, (K.T @ K) @ vector)


def other_shardings(folder):
    ours, theirs = small_problem(lambda model: fully_shard([model.first, model.last]))
    check_operators(ours, theirs)
    check_quantities(ours, theirs, (*SUMMED, camber.KFLR()))
    ours, theirs = small_problem(fully_shard, memory=30_000)  # Few weights stay gathered.
    close(*(camber.Hessian(x) @ vector_for(theirs) for x in (ours, theirs)))
    check_quantities(ours, theirs, SUMMED)


def two_axes(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    ours, theirs = small_problem(lambda model: by_layer(model, mesh))
    check_operators(ours, theirs)
    check_quantities(ours, theirs, (*SUMMED, camber.EKFAC(empirical=True)))
    close(*(camber.eigh(camber.GGN(x), 1, tol=1e-4).values for x in (ours, theirs)), 1e-7)


def algorithms(folder):
    ours, theirs = small_problem(by_layer, params=["last", "norm"])
    A, B = camber.GGN(ours), camber.GGN(theirs)
    top, expected = camber.eigh(A, 2), camber.eigh(B, 2)
    close(top.values, expected.values)
    close(A.unflatten(top.vectors[:, 0]), B.unflatten(expected.vectors[:, 0]), 1e-6)
    close(A @ top.vectors, whole(top.vectors) * top.values, 1e-6)
    close(top.vectors[:, 0].norm(), torch.tensor(1.0).double())
    close(camber.trace(A, 13).value, camber.trace(B, 13).value)
    close(camber.trace(A.block("norm.bias")).value, B.block("norm.bias").to_dense().trace())
    found, wanted = camber.diagonal(A, 3), camber.diagonal(B, 3)
    close(A.unflatten(found.value), B.unflatten(wanted.value))
    close(camber.density(A, 2, 4).nodes, camber.density(B, 2, 4).nodes)
    gradient, factors = camber.collect(ours, camber.Gradient(), camber.KFLR())
    x = camber.solve(A, gradient, damping=1.0, preconditioner=factors).x
    close(A.damped(1.0) @ x, gradient, 1e-6)


def a_rank_without_entries(folder):
    """The last of three ranks holds none of the chosen weights."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 2)).double()
    batches = [(torch.randn(n, 1, 3).double(), torch.randint(2, (n,))) for n in (3, 1)]
    model = fully_shard(copy.deepcopy(plain))
    ours = camber.Objective(model, LOSS, dealt(batches), params="0")
    theirs = camber.Objective(plain, LOSS, batches, params="0")
    A, B = camber.Hessian(ours), camber.Hessian(theirs)
    close(camber.eigh(A, checkpoint=folder / "few").values, camber.eigh(B).values)
    with torch.no_grad():
        model(batches[0][0])  # This leaves the root its whole weights.
    close(camber.trace(A).value, B.to_dense().trace())
    sampled = camber.logdet(A, 5, damping=9.0)
    assert abs(sampled.value - B.damped(9.0).to_dense().logdet()) < 4 * sampled.stderr < 0.5
    close(camber.eigh(0 * A).values, torch.zeros(1))
    gradient = camber.collect(ours, camber.Gradient())
    close(A @ camber.solve(A, gradient).x, gradient, 1e-6)


def starts_a_checkpoint(folder):
    A = camber.GGN(small_problem(by_layer, params="last")[0])
    with pytest.warns(camber.ConvergenceWarning):
        camber.eigh(A, 2, max_matvecs=5, checkpoint=folder / "run", checkpoint_every=2)
    assert len(list(folder.glob("run*"))) == 2


def resumes_the_checkpoint(folder):
    ours, theirs = small_problem(by_layer, params="last")
    found = camber.eigh(camber.GGN(ours), 2, checkpoint=folder / "run")
    expected = camber.eigh(camber.GGN(theirs), 2)
    close(found.values, expected.values)
    assert found.matvecs == expected.matvecs
    with pytest.raises(camber.CamberError, match="another problem"):
        camber.eigh(camber.EmpiricalFisher(ours), 2, checkpoint=folder / "run")


def llama(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 13, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=17, num_hidden_layers=2, tie_word_embeddings=True, use_cache=False, **sizes
    )
    plain = transformers.LlamaForCausalLM(config)
    batches = [{"input_ids": torch.randint(17, (n, 8 - n))} for n in (2, 1, 3)]
    batches = [batch | {"labels": batch["input_ids"]} for batch in batches]
    for dtype, tolerance in (None, 2e-5), (torch.bfloat16, 1e-2):
        model = copy.deepcopy(plain)
        model.activation_checkpointing_enable()
        for unit in (*model.model.layers, model):
            fully_shard(unit, mp_policy=MixedPrecisionPolicy(dtype))
        reference = copy.deepcopy(plain)
        for parameter in reference.parameters():
            parameter.data = parameter.data.to(dtype)
        ours = camber.Objective(model, data=dealt(batches))
        theirs = camber.Objective(reference, data=batches)
        vector = vector_for(theirs)
        close(camber.Hessian(ours) @ vector, camber.Hessian(theirs) @ vector, tolerance)
        quantities = camber.Gradient(), camber.Variance(), camber.KFAC(empirical=True)
        check_quantities(ours, theirs, quantities, tolerance)


def training_goes_on(folder):
    def train(is_watched):
        ours, _ = small_problem(by_layer)
        model, generator = ours.model, torch.Generator().manual_seed(dist.get_rank())
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            x = torch.randn(3, 5, generator=generator).double()
            loss = LOSS(model(x), torch.arange(3))
            if is_watched:  # Between the passes, the root still holds whole weights.
                camber.Hessian(ours) @ camber.collect(ours, camber.Gradient())
            loss.backward()
            if is_watched:
                camber.collect(ours, camber.KFAC())
            optimizer.step()
            optimizer.zero_grad()
        return whole(dict(model.named_parameters()))

    assert torch.equal(train(True), train(False))


def influence(folder):
    ours, theirs = small_problem(by_layer)
    asked = theirs.data.kept[:2]
    queries = camber.Objective(ours.model, LOSS, asked[dist.get_rank() :][:1])
    everyones = camber.Objective(theirs.model, LOSS, asked)
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, ours.data.kept)
    theirs = camber.Objective(theirs.model, LOSS, [batch for own in gathered for batch in own])
    for curvature in (camber.EKFAC(empirical=True), camber.DiagGGN(), None):
        found, expected = (camber.Influence(x, curvature, 0.1) for x in (ours, theirs))
        close(found.scores(queries), expected.scores(everyones))
        close(found.self_scores(), expected.self_scores())
    close(found.scores(queries, "parameter", 2), expected.scores(everyones, "parameter", 2))
    assert torch.equal(found.top(queries, 2).indices, expected.top(everyones, 2).indices)
    with pytest.raises(camber.CamberError, match="sharded"):
        found.index(folder / "index")
    with torch.no_grad():
        ours.model.unused.bias += 1  # Only the first rank holds its one entry.
    with pytest.raises(camber.CamberError, match="changed"):
        found.self_scores()


def errors(folder):
    ours, theirs = small_problem(by_layer)

    def fail(module, args):
        if len(args[0]) == 3:
            raise ValueError("a bad batch")

    with ours.model.tied.register_forward_pre_hook(fail):
        for job in (camber.eigh, lambda A: camber.collect(ours, camber.KFAC())):
            with pytest.raises((ValueError, camber.CamberError), match="a bad batch"):
                job(camber.Hessian(ours))
    weight = ours.model.first.weight
    stale = camber.Objective(ours.model, LOSS, ours.data.kept, penalty=lambda m: weight.sum())
    with pytest.raises(camber.CamberError, match="through the model"):
        camber.collect(stale, camber.Gradient())
    for job in (
        lambda: camber.collect(ours, camber.KFRA()),
        lambda: camber.GGN(ours).to_dense(),
        lambda: camber.Laplace(ours),
        lambda: camber.optim.KFAC(ours.model.parameters()).step(ours),
        lambda: camber.save(folder / "top", camber.eigh(camber.GGN(ours), tol=0.5)),
        lambda: camber.save(folder / "gradient", camber.collect(ours, camber.Gradient())),
    ):
        with pytest.raises(camber.CamberError, match="sharded"):
            job()
    check_quantities(ours, theirs, SUMMED)


if __name__ == "__main__":
    meeting, rank, size, *checks = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{meeting}", rank=int(rank), world_size=int(size))
    for check in checks:
        faulthandler.dump_traceback_later(280, exit=True)
        globals()[check](Path(meeting).parent)
        print(check, "holds", flush=True)
    dist.destroy_process_group()
    # Gloo's threads can abort a process while Python shuts down, so that is skipped.
    sys.stdout.flush()
    os._exit(0)
