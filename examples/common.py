"""The command line and the figures that the examples share."""

import argparse
from contextlib import contextmanager

from matplotlib.figure import Figure


def parser(doc, *, plot=False, images=False):
    """A command line with `--small`, and on request with `--plot` and `--data`."""
    options = argparse.ArgumentParser(description=doc.splitlines()[0])
    options.add_argument("--small", action="store_true", help="an offline run of a few seconds")
    if plot:
        options.add_argument("--plot", metavar="FILE", help="save the figure")
    if images:
        options.add_argument("--data", metavar="FOLDER", help="Fashion-MNIST's IDX files")
    return options


@contextmanager
def figure(path, panels=1):
    """Yields axes that lie side by side, and saves them at the end."""
    canvas = Figure((1.5 + 3.5 * panels, 3.4), dpi=130, layout="constrained")
    yield canvas.subplots(1, panels, squeeze=False)[0]
    canvas.savefig(path)
