"""The Hessian spectrum of a knowledge-graph embedding with sparse tables.

The model is DistMult (Yang et al. 2015), trained by SparseAdam against corrupted triples. The graph
is random: each relation links types of entities, and a few entities are far more frequent than the
rest. The sharpest directions lie in a few rows of the tables.

    python -m examples.knowledge_graph [--small] [--plot knowledge_graph.png]
"""

import torch
import torch.nn.functional as F
from torch import nn

import camber
from examples.common import figure, parser

RELATIONS, TYPES = 12, 8


class DistMult(nn.Module):
    def __init__(self, entities, width):
        super().__init__()
        self.entity = nn.Embedding(entities, width, sparse=True)
        self.relation = nn.Embedding(RELATIONS, width, sparse=True)
        nn.init.normal_(self.entity.weight, std=0.1)

    def forward(self, triples):
        head, relation, tail = triples.unbind(1)
        return (self.entity(head) * self.relation(relation) * self.entity(tail)).sum(1)


def make_batches(entities, facts):
    """Triples, labelled 1, and copies with a random tail, labelled 0. Low indices are frequent."""
    popularity = 1 / torch.arange(1.0, entities // TYPES + 1)
    head, tail = TYPES * popularity.multinomial(2 * facts, replacement=True).view(2, facts)
    relation, kind = torch.randint(RELATIONS, (facts,)), torch.randint(TYPES, (facts,))
    true = torch.stack([head + kind, relation, tail + (relation - kind) % TYPES], 1)
    corrupted = torch.stack([head + kind, relation, torch.randint(entities, (facts,))], 1)
    return [
        (torch.cat(pair), (torch.arange(2 * len(pair[0])) < len(pair[0])).float())
        for pair in zip(true.split(1000), corrupted.split(1000), strict=True)
    ]


def main(argv=None):
    arguments = parser(__doc__, plot=True).parse_args(argv)
    entities, width, facts, steps = (80, 4, 1500, 20) if arguments.small else (8000, 32, 20_000, 60)
    torch.manual_seed(0)
    model, batches = DistMult(entities, width), make_batches(entities, facts)
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.02)
    for triples, labels in batches * 5:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(triples), labels).backward()
        optimizer.step()

    objective = camber.Objective(model, F.binary_cross_entropy_with_logits, batches)
    hessian = camber.Hessian(objective)
    top, bottom = camber.eigh(hessian, 5), camber.eigh(hessian, which="smallest", tol=1e-3)
    density = camber.density(hessian, probes=2, steps=steps)
    print(objective, f"loss {camber.collect(objective, camber.Loss()):.3f}", top, bottom, sep="\n")

    sharpest = hessian.unflatten(top.vectors[:, 0])
    shares = {name: table.square().sum(1) for name, table in sharpest.items()}
    for name, share in shares.items():
        largest, rows = share.topk(TYPES)
        print(f"{name} holds {share.sum():.1%} of the top eigenvector,", end=" ")
        print(f"with {largest.sum():.1%} in the rows {rows.tolist()}")

    if arguments.plot:
        with figure(arguments.plot) as (axes,):
            density.plot(ax=axes)
    return {"hessian": hessian, "top": top, "bottom": bottom, "density": density, "shares": shares}


if __name__ == "__main__":
    main()
