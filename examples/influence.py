"""Which training images help and harm a CNN's predictions, and which have a wrong label.

A tenth of the Fashion-MNIST labels are made wrong before training.

    python -m examples.influence [--small] [--plot influence.png]
"""

import torch
from torch import nn

import camber
from examples.common import figure, parser
from examples.fashion import batches, images, trained_cnn


def main(argv=None):
    arguments = parser(__doc__, plot=True, images=True).parse_args(argv)
    torch.manual_seed(0)
    count = 1000 if arguments.small else 10_000
    (x, y), asked = images("train", count, arguments.data), images("test", 5, arguments.data)
    wrong = count // 10
    y[:wrong] = (y[:wrong] + torch.randint(1, 10, (wrong,))) % 10
    model = trained_cnn(x, y, epochs=10)

    train = camber.Objective(model, nn.CrossEntropyLoss(), batches(x, y))
    queries = camber.Objective(model, nn.CrossEntropyLoss(), asked)
    influence = camber.Influence(train)
    helpful = influence.top(queries, k=5).indices
    harmful = influence.top(queries, k=5, largest=False).indices
    suspects = influence.self_scores().topk(wrong).indices

    results = {"wrong labels found": (suspects < wrong).float().mean()}
    for name, found in (("helpful", helpful), ("harmful", harmful)):
        results[name] = (y[found] == asked[1][:, None]).float().mean()
        print(f"{results[name]:.0%} of the most {name} samples have the query's label")
    print(
        f"{results['wrong labels found']:.0%} of the {wrong:,} largest self-scores are wrong labels"
    )
    if arguments.plot:
        rows = torch.cat([asked[0], x[helpful, 0], x[harmful, 0]], 1)
        with figure(arguments.plot) as (axes,):
            axes.imshow(
                rows.transpose(1, 2).flatten(2).flatten(0, 1).numpy(force=True), cmap="Greys"
            )
            axes.set_xticks([14, 98, 238], ["Query", "Most helpful", "Most harmful"])
            axes.vlines([27.5, 167.5], -0.5, 139.5)
            axes.set_yticks([])
    return results


if __name__ == "__main__":
    main()
