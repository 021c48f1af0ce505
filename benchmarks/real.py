"""Real architectures on batches of changing shape, the first call included.

A contender takes a stream, and returns its step for one batch. Its time is that of being built and
of all the steps, on a copy of the model that it has not seen before.
"""

import copy
import statistics
from functools import partial

import curvlinops
import hessian_eigenthings
import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from torch import nn
from torch.func import functional_call, grad, jvp
from torch.nn.attention import SDPBackend, sdpa_kernel

import camber
from benchmarks import real_workloads
from benchmarks.measuring import print_table, seconds
from benchmarks.real_workloads import Stream, logits_and_targets, sample_losses

PRODUCTS = 4  # On each batch.
NORMS, CLIPPED, KFAC = "per-sample norms", "clipped gradient", "KFAC"
HESSIAN, GGN = f"{PRODUCTS} Hessian products", f"{PRODUCTS} GGN products"
ROWS = {
    **{name: [NORMS, KFAC, HESSIAN, GGN] for name in ("llama", "lora", "vit")},
    "smollm2": [NORMS, KFAC, HESSIAN],
    "private_cnn": [CLIPPED],
    "private_bert": [CLIPPED],
}
QUANTITIES = {
    NORMS: camber.SampleSquaredNorms(),
    CLIPPED: camber.ClippedGradient(1.0),
    KFAC: camber.KFAC(),
}


def _ones(stream):
    return torch.cat([torch.ones_like(p).flatten() for p in stream.trained.values()])


def gradient(stream):
    leaves = list(stream.trained.values())
    return lambda batch: torch.autograd.grad(stream.model(**batch).loss, leaves)


def ours(row, stream):
    vector = None if row in QUANTITIES else _ones(stream)

    def step(batch):
        objective = camber.Objective(stream.model, data=batch)
        if row in QUANTITIES:
            return camber.collect(objective, QUANTITIES[row])
        operator = (camber.Hessian if row == HESSIAN else camber.GGN)(objective)
        for _ in range(PRODUCTS):
            operator @ vector

    return step


def double_backward(stream):
    """The baseline: it keeps the gradient's graph between products, and checks nothing."""
    leaves = list(stream.trained.values())
    vector = [torch.ones_like(leaf) for leaf in leaves]

    def step(batch):
        with sdpa_kernel(SDPBackend.MATH):
            first = torch.autograd.grad(stream.model(**batch).loss, leaves, create_graph=True)
        for _ in range(PRODUCTS):
            torch.autograd.grad(first, leaves, vector, retain_graph=True)

    return step


def opacus(row, is_ghost, stream):
    model = stream.model.train()
    wrapped = (GradSampleModuleFastGradientClipping if is_ghost else GradSampleModule)(
        model, strict=False, loss_reduction="sum"
    )

    def step(batch):
        wrapped.zero_grad(set_to_none=True)
        losses = sample_losses(wrapped, batch)
        losses.sum().backward(retain_graph=is_ghost and row == CLIPPED)
        if is_ghost:
            norms = wrapped.get_norm_sample()
        else:
            each = [p.grad_sample.flatten(1) for p in stream.trained.values()]
            norms = torch.stack([rows.norm(dim=1) for rows in each]).norm(dim=0)
        weights = (1 / norms).clamp(max=1)
        if row == CLIPPED and is_ghost:
            model.zero_grad()
            wrapped.disable_hooks()
            (weights @ losses).backward()
            wrapped.enable_hooks()
        elif row == CLIPPED:
            return [weights @ rows for rows in each]

    return step


def _as_function(stream):
    def loss(values, batch):
        def model(**inputs):
            return functional_call(stream.model, values, (), inputs)

        return sample_losses(model, batch).sum()

    return loss, {name: p.detach() for name, p in stream.trained.items()}


def func(row, transform, stream):
    """`torch.func`. Padding is on the right, so a causal model needs no mask, which vmap lacks."""
    loss, values = _as_function(stream)
    vector = {name: torch.ones_like(p) for name, p in values.items()}

    def per_sample(batch):
        one = grad(lambda values, own: loss(values, {key: x[None] for key, x in own.items()}))
        each = [x.flatten(1) for x in torch.vmap(one, (None, 0))(values, batch).values()]
        norms = torch.stack([rows.norm(dim=1) for rows in each]).norm(dim=0)
        return norms if row == NORMS else [(1 / norms).clamp(max=1) @ rows for rows in each]

    def product(batch):
        return jvp(grad(partial(loss, batch=batch)), (values,), (vector,))[1]

    call = transform(product if row == HESSIAN else per_sample)

    def step(batch):
        batch = {key: x for key, x in batch.items() if key != "attention_mask"}
        with sdpa_kernel(SDPBackend.MATH):
            for _ in range(PRODUCTS if row == HESSIAN else 1):
                call(batch)

    return step


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return logits_and_targets(self.model, batch)[0].flatten(0, 1)


def curvlinops_(row, stream):
    """Its KFAC covers linear and convolutional layers alone."""
    model, leaves, vector = _Logits(stream.model), list(stream.trained.values()), _ones(stream)
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    covered = [p for layer in layers for p in layer.parameters() if p.requires_grad]
    options = {"check_deterministic": False, "batch_size_fn": lambda batch: len(batch["labels"])}

    def step(batch):
        labels = batch["labels"]
        data = [(batch, (labels if labels.ndim == 1 else labels.roll(-1, 1)).flatten())]
        arguments = {"num_data": len(labels), **options}
        if row == KFAC:
            return curvlinops.KFACLinearOperator(
                model,
                nn.CrossEntropyLoss(),
                covered,
                data,
                fisher_type="mc",
                num_per_example_loss_terms=labels[0].numel(),
                **arguments,
            ).compute_kronecker_factors()
        kind = curvlinops.HessianLinearOperator if row == HESSIAN else curvlinops.GGNLinearOperator
        operator = kind(model, nn.CrossEntropyLoss(), leaves, data, **arguments)
        with sdpa_kernel(SDPBackend.MATH):
            for _ in range(PRODUCTS):
                operator @ vector

    return step


def eigenthings(stream):
    vector = _ones(stream)

    def step(batch):
        operator = hessian_eigenthings.HessianOperator(
            stream.model, [batch], lambda model, own: model(**own).loss
        )
        with sdpa_kernel(SDPBackend.MATH):
            for _ in range(PRODUCTS):
                operator.matvec(vector)

    return step


def peers(name, row):
    found = {}
    if row in (NORMS, CLIPPED):
        found["Opacus"] = partial(opacus, row, False)
        if name != "smollm2":  # Ghost clipping refuses tied weights.
            found["Opacus, ghost"] = partial(opacus, row, True)
    elif row != HESSIAN or name == "vit":  # Its forward mode has no rule for SiLU's backward.
        found["curvlinops"] = partial(curvlinops_, row)
    if row == HESSIAN:
        found["hessian-eigenthings"] = eigenthings
    # BERT's mask code does not run under vmap. SmolLM2 is left to the quicker peers.
    if row in (NORMS, CLIPPED, HESSIAN) and name not in ("smollm2", "private_bert"):
        found["torch.func"] = partial(func, row, lambda function: function)
    return found


def stream_seconds(contender, stream, device):
    fresh = Stream(copy.deepcopy(stream.model), stream.batches)

    def run():
        step = contender(fresh)
        for batch in fresh.batches:
            step(batch)

    return seconds(run, device)


def compiled_seconds(row, stream, device):
    """The steps of `torch.func` under `torch.compile`, after a pass that compiles every shape."""
    torch.compiler.reset()
    step = func(row, partial(torch.compile, dynamic=False), stream)
    first, later = (seconds(lambda: list(map(step, stream.batches)), device) for _ in range(2))
    return first, later


def main(options):
    speedups = []

    def cells():
        for name in options.models:
            stream = real_workloads.load(name, options.device)
            for row in ROWS[name]:
                others = peers(name, row)
                contenders = {"gradient": gradient, "camber": partial(ours, row), **others}
                contenders |= {"plain": double_backward} if row == HESSIAN else {}
                turns = [
                    {
                        key: stream_seconds(c, stream, options.device)
                        for key, c in contenders.items()
                    }
                    for _ in range(1 if name == "smollm2" else 2)
                ]
                best = {key: min(turn[key] for turn in turns) for key in contenders}
                if options.compile and "torch.func" in others:
                    first, later = compiled_seconds(row, stream, options.device)
                    label = f"torch.func, compiled in {first:.0f} s"
                    others[label], best[label] = None, later
                cost = {key: time / best["gradient"] for key, time in best.items()}
                peer = min(others, key=cost.get)
                speedups.append(cost[peer] / cost["camber"])
                yield [
                    *(name, row, f"{cost['camber']:.2f}", f"{cost[peer]:.2f} {peer}"),
                    *(f"{speedups[-1]:.2f}", f"{cost['plain']:.2f}" if "plain" in cost else ""),
                ]

    print_table(["Model", "Result", "Time", "Fastest peer", "Speed-up", "Double backward"], cells())
    print(f"Geometric mean of the speed-ups: {statistics.geometric_mean(speedups):.2f}\n")
