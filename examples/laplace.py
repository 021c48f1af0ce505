"""A Laplace approximation calibrates an overconfident Fashion-MNIST CNN.

python -m examples.laplace [--small] [--data FOLDER] [--plot laplace.png]
"""

import torch
import torch.nn.functional as F

import camber
from examples import fashion
from examples.common import figure, parser


def main(argv=None):
    arguments = parser(__doc__, plot=True, images=True).parse_args(argv)
    count, epochs, held_out = (500, 40, 500) if arguments.small else (10_000, 20, 2000)
    torch.manual_seed(0)
    x, y = fashion.images("train", count + held_out, arguments.data)
    test_x, test_y = fashion.images("test", max(count, 1000), arguments.data)
    model = fashion.trained_cnn(x[:count], y[:count], epochs)

    train = camber.Objective(model, F.cross_entropy, fashion.batches(x[:count], y[:count]))
    validation = camber.Objective(model, F.cross_entropy, fashion.batches(x[count:], y[count:]))
    posterior = camber.Laplace(train).tune(validation)
    found = posterior.predict(test_x)

    print(f"prior precision {posterior.prior_precision:.3g}")
    predictions, results = {"point estimate": found.point, "Laplace": found}, {}
    for name, prediction in predictions.items():
        loss, error = prediction.log_loss(test_y), prediction.calibration_error(test_y)
        results[name] = {"log loss": loss, "calibration error": error}
        print(f"{name}: log loss {loss:.3f}, calibration error {error:.3f}")
    if arguments.plot:
        with figure(arguments.plot) as (ax,):
            for name, prediction in predictions.items():
                prediction.plot_reliability(test_y, ax, label=name)
            ax.legend()
    return results


if __name__ == "__main__":
    main()
