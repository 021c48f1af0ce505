"""kronfluence on a model and its data, for the benchmarks and the tests."""

import copy
import logging
import tempfile
from itertools import count

import torch
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset


def tracked(model):
    """The modules that kronfluence covers."""
    return [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]


class SummedCrossEntropy(Task):
    def compute_train_loss(self, batch, model, sample=False):
        logits, labels = model(batch[0]).flatten(0, -2), batch[1].flatten()
        if sample:
            labels = torch.multinomial(logits.detach().softmax(1), 1).flatten()
        return F.cross_entropy(logits, labels, reduction="sum")

    def compute_measurement(self, batch, model):
        return self.compute_train_loss(batch, model)


class Kronfluence:
    """Its EKFAC, with each block damped by a tenth of its mean eigenvalue.

    Args:
        train: The inputs and the labels, with the classes last in the model's output.
    """

    def __init__(self, model, train, batch_size, *, empirical=False):
        logging.getLogger("kronfluence").setLevel(logging.ERROR)
        self._folder, self._names = tempfile.TemporaryDirectory(), map(str, count())
        self._train, self._batch_size, self._empirical = (
            TensorDataset(*train),
            batch_size,
            empirical,
        )
        self._dtype, task = next(model.parameters()).dtype, SummedCrossEntropy()
        self._analyzer = Analyzer(
            "analysis",
            prepare_model(copy.deepcopy(model), task),
            task,
            cpu=True,
            log_level=logging.ERROR,
            disable_tqdm=True,
            output_dir=self._folder.name,
        )

    def _types(self, *stages):
        return {f"{stage}_dtype": self._dtype for stage in ("per_sample_gradient", *stages)}

    def fit(self):
        types = self._types("activation_covariance", "gradient_covariance", "lambda")
        self._factors = next(self._names)
        self._analyzer.fit_all_factors(
            self._factors,
            self._train,
            per_device_batch_size=self._batch_size,
            factor_args=FactorArguments(use_empirical_fisher=self._empirical, **types),
        )
        return self

    def _options(self):
        types = self._types("precondition", "score")
        return {
            "train_dataset": self._train,
            "per_device_train_batch_size": self._batch_size,
            "score_args": ScoreArguments(damping_factor=None, **types),
        }

    def scores(self, queries):
        """(Q, N), with all queries in one pass."""
        name, dataset = next(self._names), TensorDataset(*queries)
        self._analyzer.compute_pairwise_scores(
            name,
            self._factors,
            dataset,
            per_device_query_batch_size=len(dataset),
            **self._options(),
        )
        return self._analyzer.load_pairwise_scores(name)["all_modules"]

    def self_scores(self):
        name = next(self._names)
        self._analyzer.compute_self_scores(name, self._factors, **self._options())
        return self._analyzer.load_self_scores(name)["all_modules"]
