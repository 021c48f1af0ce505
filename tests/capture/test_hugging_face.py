import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import camber
from tests.reference import Problem, assert_near, flat

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 6}
GPT2 = {
    "n_layer": 2,
    "n_embd": 8,
    "n_head": 2,
    "vocab_size": 9,
    "n_positions": 16,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 6, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "num_labels": 3}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=9, num_key_value_heads=1, **SMALL)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5)),
    "bert": lambda: hf.BertForSequenceClassification(
        hf.BertConfig(vocab_size=9, num_labels=3, max_position_embeddings=16, **SMALL)
    ),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(image_size=8, patch_size=4, num_labels=3, **SMALL)
    ),
    "resnet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(**RESNET)),
}


def text(length):
    ids = F.pad(
        torch.randint(1, 9, (4, 6), generator=torch.Generator().manual_seed(0)), (0, length - 6)
    )
    mask = (torch.arange(length) < torch.tensor([6, 2, 4, 5])[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def problem_for(name, length=6):
    torch.manual_seed(0)
    model, classes = MODELS[name]().double().eval(), torch.tensor([0, 1, 2, 1])

    def forward(model, batch):
        return model(
            **{key: value for key, value in batch.items() if key != "labels"}
        ).logits, batch["labels"]

    if name in ("vit", "resnet"):
        batch = {"pixel_values": torch.randn(4, 3, 8, 8).double(), "labels": classes}
    else:
        batch = text(length) | {
            "bert": {"labels": classes},
            "t5": {"decoder_input_ids": text(length)["input_ids"]},
        }.get(name, {})
    if batch["labels"].ndim == 1:
        return Problem(model, nn.CrossEntropyLoss(), batch, forward, options={"forward": None})

    def terms(logits, labels):
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")

    return Problem(model, camber.CausalLMLoss(), batch, forward, terms, options={"forward": None})


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_is_fast_and_right(name):
    problem = problem_for(name)
    assert all(
        path.fast and path.rule != "unused" for path in camber.explain(problem.objective()).values()
    )
    rows, norms = camber.collect(
        problem.objective(3, 1), camber.SampleGradients(), camber.SampleSquaredNorms()
    )
    assert_near(flat(rows, 1), problem.sample_gradients, 1e-6)  # some norms are taken in float32
    assert_near(sum(norms.values()), problem.sample_gradients.square().sum(1), 1e-6)


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_padding_does_not_enter_the_factors(name, sharing):
    short, long = (
        camber.collect(problem_for(name, length).objective(*sizes), camber.KFLR(sharing=sharing))
        for length, sizes in ((6, ()), (10, (1, 3)))
    )
    vector = torch.randn(short.shape[0], dtype=torch.float64)
    assert_near(long @ vector, short @ vector)
    assert all(
        block.kind == "kronecker" for key, block in short.blocks.items() if block.shape[0] > 32
    )


def test_the_models_own_loss_with_checkpointing():
    problem = problem_for("gpt2")
    vector = torch.randn(len(problem.gradient()), dtype=torch.float64)
    expected = problem.hessian_times(vector)
    problem.model.gradient_checkpointing_enable({"use_reentrant": True})
    for module in problem.model.train().modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    objective = camber.Objective(problem.model, None, problem.objective(3, 1).data.source)
    assert_near(camber.Hessian(objective) @ vector, expected, 1e-5)


def test_an_encoder_decoder_from_its_labels_alone():
    torch.manual_seed(0)
    model = (
        hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **T5)).double().eval()
    )

    def factors(length):
        batch = text(length) | {"labels": text(6)["labels"].flip(0)}
        objective = camber.Objective(model, lambda o, t: F.cross_entropy(o.mT, t), batch)
        loss, kflr = camber.collect(objective, camber.Loss(), camber.KFLR())
        assert_near(loss, model(**batch).loss.detach(), 1e-6)
        return kflr @ torch.ones(kflr.shape[0])

    assert_near(factors(6), factors(8), 1e-6)
