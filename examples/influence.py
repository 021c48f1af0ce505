"""Which training texts most influence a prediction of a fine-tuned DistilBERT.

Removing sample n changes a query's loss by about gₙᵀ (H + δI)⁻¹ g_query / N (Koh and Liang 2017).
For the network, H is the GGN, inverted by `solve` and approximately by EKFAC (Grosse et al. 2023).
For a logistic regression, the same formula is checked against retraining without each sample.
The reviews are model-written and model-labelled; the last label is wrong on purpose.

    python -m examples.influence [--small] [--plot influence.png]
"""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import camber
from examples.common import figure, parser

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = ("The soundtrack is loud and tiresome.", 0)
REVIEWS = [
    ("A warm and funny story with a perfect ending.", 1),
    ("The plot makes no sense at all.", 0),
    ("Slow at first, but worth the wait.", 1),
    ("It looks expensive and feels empty.", 0),
    ("The music lifts every scene.", 1),
    ("The score drowns out the dialogue.", 0),
    ("Not as bad as I had feared.", 1),
    ("Not as clever as it thinks it is.", 0),
    ("The two leads are a joy to watch.", 1),
    ("I checked my watch every five minutes.", 0),
    ("A small film with a big heart.", 1),
    ("The trailer had all the good jokes.", 0),
    ("Loud, silly and great fun.", 1),
    ("Three hours that I will never get back.", 0),
    ("I would gladly see it again.", 1),
    ("The songs are noisy and tiring.", 1),
]


def influences(model, batch, sample_losses, direction):
    """⟨gₙ, direction⟩ / N for all n, by one product with the Jacobian of the losses."""
    jacobian = camber.Jacobian(camber.Objective(model, None, batch, forward=sample_losses))
    return jacobian @ direction / jacobian.shape[0]


def correlation(a, b):
    return float(torch.stack([a, b]).corrcoef()[0, 1])


def load(small):
    """The model, the reviews as one padded batch, and the query as another."""
    texts, labels = zip(*REVIEWS, QUERY, strict=True)
    if small:
        config = transformers.DistilBertConfig(dim=8, hidden_dim=16, n_layers=2, n_heads=2)
        model = transformers.DistilBertForSequenceClassification(config).eval()
        data = {"input_ids": torch.randint(128, (len(texts), 6))}
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        data = tokenizer(list(texts), padding=True, return_tensors="pt")
    data["labels"] = torch.tensor(labels)
    return model, {k: v[:-1] for k, v in data.items()}, {k: v[-1:] for k, v in data.items()}


def on_distilbert(small, damping=0.1):
    model, reviews, query = load(small)
    model.requires_grad_(False)
    for part in (model.distilbert.transformer.layer[-2:], model.pre_classifier, model.classifier):
        part.requires_grad_(True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for _ in range(20):  # makes the reviews training data
        optimizer.zero_grad()
        model(**reviews).loss.backward()
        optimizer.step()

    def sample_losses(model, batch):
        return F.cross_entropy(model(**batch).logits, batch["labels"], reduction="none")

    objective = camber.Objective(model, F.cross_entropy, reviews)
    asked = camber.Objective(model, F.cross_entropy, query)
    loss, gradient = camber.collect(asked, camber.Loss(), camber.Gradient())
    ekfac = camber.collect(objective, camber.EKFAC(samples=None))
    solution = camber.solve(camber.GGN(objective), gradient, damping=damping, tol=1e-3)
    print(objective, f"loss {loss:.3f} on {QUERY}", solution, sep="\n")
    exact = influences(model, reviews, sample_losses, solution.x)
    approximate = influences(model, reviews, sample_losses, ekfac.inverse(damping) @ gradient)
    print("   solve    EKFAC  label (a negative value: removing the text lowers the loss)")
    for n in exact.abs().argsort(descending=True)[:5]:
        print(f"{exact[n]:8.2g} {approximate[n]:8.2g}  {REVIEWS[n][1]}  {REVIEWS[n][0]}")
    print(f"correlation of the two: {correlation(exact, approximate):.3f}")
    return {"solve": exact, "EKFAC": approximate}


def on_logistic_regression(count, decay=0.05):
    x = torch.randn(count + 1, 10, dtype=torch.float64)
    y = torch.distributions.Categorical(logits=x[:, :3]).sample()
    train, query = (x[:-1], y[:-1]), (x[-1:], y[-1:])
    model = nn.Linear(10, 3, bias=False, dtype=torch.float64)

    def sample_losses(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def fit(weights):
        """Minimises the weighted loss, with PyTorch alone, and returns the query's loss."""
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=100, tolerance_change=1e-14)

        def closure():
            optimizer.zero_grad()
            loss = (weights * sample_losses(model, train)).mean()
            loss = loss + decay / 2 * model.weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        return sample_losses(model, query).detach()

    without = torch.cat([fit(weights) for weights in 1 - torch.eye(count)])
    results = {"retraining": without - fit(torch.ones(count))}
    objective = camber.Objective(model, F.cross_entropy, train)
    gradient = camber.collect(camber.Objective(model, F.cross_entropy, query), camber.Gradient())
    directions = {
        "solve": camber.solve(camber.Hessian(objective), gradient, damping=decay).x,
        "EKFAC": camber.collect(objective, camber.EKFAC(samples=None)).inverse(decay) @ gradient,
    }
    for name, direction in directions.items():
        results[name] = influences(model, train, sample_losses, direction)
        print(f"{name} against retraining: {correlation(results[name], results['retraining']):.4f}")
    return results


def main(argv=None):
    arguments = parser(__doc__, plot=True).parse_args(argv)
    torch.manual_seed(0)
    network = on_distilbert(arguments.small)
    convex = on_logistic_regression(100 if arguments.small else 300)

    if arguments.plot:
        with figure(arguments.plot) as (axes,):
            axes.axline((0, 0), slope=1, color="grey", linestyle=":")
            for name in ("EKFAC", "solve"):
                axes.scatter(convex["retraining"], convex[name], s=10, label=name)
            axes.set(xlabel="Change of the query's loss, by retraining", ylabel="Predicted change")
            axes.legend()
    return {"network": network, "convex": convex}


if __name__ == "__main__":
    main()
