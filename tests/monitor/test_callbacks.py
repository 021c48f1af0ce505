"""The callbacks and the optimizers, under the real trainers."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import camber
from tests.optim.problems import batch, classifier, same

pytestmark = pytest.mark.slow


def hugging_face_trainer(folder, callbacks, **options):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_positions=6, n_embd=8, n_layer=1, n_head=2))
    tokens = torch.randint(11, (6,)).repeat(64, 1)
    tokens[:, -1] = torch.randint(11, (64,))
    defaults = {
        "max_steps": 5, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2,
        "logging_steps": 1, "save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True,
        "learning_rate": 1e-2,
    }  # fmt: skip
    arguments = TrainingArguments(str(folder), **defaults | options)
    data = [{"input_ids": row, "labels": row} for row in tokens]
    return Trainer(model, arguments, train_dataset=data, callbacks=callbacks)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_logs_and_resumes_and_trains_as_it_would(bf16, tmp_path):
    from transformers import TrainerCallback

    from camber.integrations.transformers import CurvatureCallback

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **context):
            if "sharpness" in logs:
                logged[state.global_step] = logs["sharpness"]

    def losses(trainer):
        return [row["loss"] for row in trainer.state.log_history if "loss" in row]

    logged, callback, later = {}, CurvatureCallback(every=2), CurvatureCallback(every=2)
    plain = hugging_face_trainer(tmp_path / "plain", [], bf16=bf16)
    plain.train()
    watched = hugging_face_trainer(tmp_path / "watched", [Logger(), callback], bf16=bf16)
    watched.train()
    assert same(plain.model.state_dict(), watched.model.state_dict())
    assert losses(plain) == losses(watched)
    history = callback.monitor.history
    assert logged == {row["step"] + 1: row["sharpness"] for row in history}
    assert list(logged) == [1, 3, 5]

    ((probe, _),) = callback._probes
    objective = camber.Objective(watched.model.eval(), data=dict(probe))
    expected = camber.eigh(camber.Hessian(objective)).values[0]
    assert history[-1]["sharpness"] == pytest.approx(float(expected), rel=0.02)

    resumed = hugging_face_trainer(tmp_path / "resumed", [later], bf16=bf16)
    resumed.train(str(tmp_path / "watched" / "checkpoint-2"))
    assert later.monitor.history == history

    added = hugging_face_trainer(tmp_path / "added", [later], bf16=bf16)
    added.train(str(tmp_path / "plain" / "checkpoint-2"))
    assert [row["step"] for row in later.monitor.history] == [2, 4]


@pytest.mark.parametrize("accumulation", [1, 3])
def test_batches_of_one_sample(accumulation, tmp_path):
    from camber.integrations.transformers import CurvatureCallback

    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation}
    hugging_face_trainer(
        tmp_path, [callback := CurvatureCallback()], max_steps=1, **options
    ).train()
    (figures,) = callback.monitor.history
    assert figures["sharpness"] > 0
    assert math.isnan(figures["noise_scale"]) == (accumulation == 1)


def test_a_loss_that_the_model_does_not_compute_is_refused(tmp_path):
    from camber.integrations.transformers import CurvatureCallback

    trainer = hugging_face_trainer(tmp_path, [CurvatureCallback()], label_smoothing_factor=0.1)
    with pytest.raises(camber.CamberError, match="label smoothing"):
        trainer.train()


def lightning_module(manual=False):
    from lightning import LightningModule
    from torchmetrics import MeanMetric

    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.mean, self.calls = classifier(), MeanMetric(), 0

        def training_step(self, data):
            loss = F.cross_entropy(self.net(data[0]), data[1])
            self.calls += 1
            self.mean.update(loss.detach())
            self.log("loss", loss, on_epoch=True)
            return {"loss": loss}

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    class Manual(Classifier):
        def training_step(self, data):
            self.optimizers().step(objective=camber.Objective(self.net, F.cross_entropy, data))

        def configure_optimizers(self):
            return camber.optim.KFAC(self.parameters())

    torch.manual_seed(0)
    module = Manual() if manual else Classifier()
    module.automatic_optimization = not manual
    return module


def fit(module, folder, callbacks=(), checkpoint=None, **options):
    from lightning import Trainer
    from lightning.pytorch.loggers import CSVLogger

    trainer = Trainer(
        accelerator="cpu", logger=CSVLogger(folder), callbacks=list(callbacks),
        enable_progress_bar=False, enable_model_summary=False, **options,
    )  # fmt: skip
    trainer.fit(module, DataLoader(TensorDataset(*batch(0, 48)), 12), ckpt_path=checkpoint)
    return trainer


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_logs_and_resumes_and_trains_as_it_would(precision, tmp_path):
    from camber.integrations.lightning import CurvatureCallback

    options = {"precision": precision, "accumulate_grad_batches": 2, "max_epochs": 3}
    callback, later = (CurvatureCallback(every=5, samples=12) for _ in range(2))
    plain = fit(lightning_module(), tmp_path / "plain", **options)
    watched = fit(module := lightning_module(), tmp_path / "watched", [callback], **options)
    assert same(plain.model.state_dict(), module.state_dict())
    assert module.calls == module.mean.update_count == 12
    assert plain.callback_metrics["loss_epoch"] == watched.callback_metrics["loss_epoch"]

    history = callback.monitor.history
    assert [row["step"] for row in history] == [0, 5]
    table = (tmp_path / "watched/lightning_logs/version_0/metrics.csv").read_text()
    assert all(str(row["preconditioned_sharpness"]) in table for row in history)
    net = copy.deepcopy(module.net)
    net[3] = nn.Identity()
    objective = camber.Objective(net, F.cross_entropy, tuple(x[:12] for x in batch(0, 48)))
    expected = camber.eigh(camber.Hessian(objective)).values[0]
    assert history[-1]["sharpness"] == pytest.approx(float(expected), rel=0.03)

    broken = fit(lightning_module(), tmp_path, [callback], **options | {"max_epochs": 1})
    broken.save_checkpoint(tmp_path / "last.ckpt")
    state = torch.get_rng_state()
    resumed = lightning_module()
    torch.set_rng_state(state)
    fit(resumed, tmp_path, [later], tmp_path / "last.ckpt", **options)
    assert later.monitor.history[0] == history[0]
    assert later.monitor.history[1] == pytest.approx(history[1], rel=0.5)  # Other dropout masks.


def decay(net):
    return 0.3 * sum(p.square().sum() for p in net.parameters())


LOSSES = {
    "mean": lambda net, x, y: F.cross_entropy(net(x), y) + decay(net),
    "hand-written mean": lambda net, x, y: net(x).exp().mean(),
    "sum": lambda net, x, y: F.cross_entropy(net(x), y, reduction="sum"),
    "hand-written sum": lambda net, x, y: net(x).exp().sum() + decay(net),
    "both": lambda net, x, y: (
        F.cross_entropy(net(x), y) + nn.MSELoss(reduction="sum")(net(x), x[:, 1:])
    ),
    "contrastive": lambda net, x, y: F.cross_entropy(
        net(x) @ net(x.flip(1)).T, torch.arange(len(x))
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*NaN for the noise scale")
@pytest.mark.parametrize("name", LOSSES)
def test_only_a_mean_is_measured_on_a_part_of_the_batch(name, tmp_path):
    from camber.integrations.lightning import CurvatureCallback

    module, callback = lightning_module(), CurvatureCallback(tol=1e-4)
    net = module.net = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Tanh())
    type(module).training_step = lambda self, data: LOSSES[name](self.net, *data)
    fit(module, tmp_path, [callback], max_steps=1, accumulate_grad_batches=2)
    x, y = (part[: 4 if "mean" in name else 12] for part in batch(0, 48))
    (g,) = torch.autograd.grad(LOSSES[name](net, x, y), net[0].weight, create_graph=True)
    rows = [
        torch.autograd.grad(entry, net[0].weight, retain_graph=True)[0] for entry in g.flatten()
    ]
    expected = torch.linalg.eigvalsh(torch.stack(rows).flatten(1))[-1]
    assert callback.monitor.history[0]["sharpness"] == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning_counts_the_steps_of_cambers_optimizers(tmp_path):
    from camber.integrations.lightning import CurvatureCallback

    module, twin = lightning_module(manual=True), lightning_module(manual=True).net
    assert fit(module, tmp_path, max_steps=3).global_step == 3
    assert not same(module.net.state_dict(), twin.state_dict())
    with pytest.raises(camber.CamberError, match="manual optimization"):
        fit(module, tmp_path, [CurvatureCallback()], max_steps=3)
