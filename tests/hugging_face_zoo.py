"""Tiny Hugging Face models under their own loss, and dense float64 references. N is 4."""

import copy
from dataclasses import dataclass
from functools import cached_property

import peft
import torch
import transformers as hf
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import camber
from tests.reference import cut

N, LENGTH, WORDS = 4, 5, 6
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = SMALL | {"num_key_value_heads": 1, "num_local_experts": 3, "num_experts_per_tok": 2}
PROBLEMS = {}


@dataclass
class OwnLoss:
    """`heads` maps the model's result to (coefficient, logits, targets) for each mean in its loss.

    Logits are (N, …, C) with integer targets, or have the shape of binary targets, NaN if ignored.
    """

    model: torch.nn.Module
    batch: dict
    heads: object

    def objective(self, *sizes, **options):
        data = cut(self.batch, *sizes) if sizes else [self.batch]
        return camber.Objective(self.model, data=data, seed=0, **options)

    @cached_property
    def twin(self):
        """PyTorch's grouped product has no float64, so the reference loops over the experts."""
        twin = copy.deepcopy(self.model)
        twin.set_experts_implementation("eager")
        return twin

    def run(self, batch):
        with sdpa_kernel(SDPBackend.MATH):
            return self.twin(**batch)

    @cached_property
    def result(self):
        return self.run(self.batch)

    def slope(self, scalar, **options):
        leaves = [p for p in self.twin.parameters() if p.requires_grad]
        options |= {"retain_graph": True, "materialize_grads": True}
        return torch.cat([g.flatten() for g in torch.autograd.grad(scalar, leaves, **options)])

    @cached_property
    def gradient(self):
        return self.slope(self.result.loss, create_graph=True)

    def hessian_times(self, vector):
        return self.slope(self.gradient @ vector)

    @cached_property
    def sample_losses(self):
        return sum(c * _shares(*head) for c, *head in self.heads(self.result)) * N

    @cached_property
    def sample_gradients(self):
        return torch.stack([self.slope(loss) for loss in self.sample_losses])

    @cached_property
    def ggn(self):
        total = 0
        for coefficient, logits, targets in self.heads(self.result):
            jacobian = torch.stack([self.slope(entry) for entry in logits.flatten()])
            middle = torch.autograd.functional.hessian(
                lambda z, targets=targets: _shares(z, targets).sum(), logits.detach().double()
            )
            total += coefficient * jacobian.T @ middle.reshape(len(jacobian), -1) @ jacobian
        return total


def _shares(logits, targets):
    """(N,) each sample's part of the mean."""
    if targets.is_floating_point():
        counted = ~targets.isnan()
        terms = F.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none")
    else:
        counted = targets >= 0
        terms = F.cross_entropy(logits.movedim(-1, 1), targets, reduction="none")
    return (terms * counted).reshape(N, -1).sum(1) / counted.sum()


def problem(build):
    PROBLEMS[build.__name__] = build
    return build


def make(build):
    torch.manual_seed(0)
    found = build()
    with torch.no_grad():
        for parameter in found.model.double().eval().parameters():
            parameter += 0.4 * torch.randn_like(parameter)
    return found


def text():
    mask = (torch.arange(LENGTH) < torch.tensor([5, 2, 3, 4])[:, None]).long()
    ids = torch.randint(1, WORDS, (N, LENGTH)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def language_model(model):
    batch = text()
    return OwnLoss(model, batch, lambda out: [(1, out.logits[:, :-1], batch["labels"][:, 1:])])


@problem
def mixtral(**options):
    return language_model(hf.MixtralForCausalLM(hf.MixtralConfig(**EXPERTS, **options)))


@problem
def experts_with_biases():
    return language_model(hf.GptOssForCausalLM(hf.GptOssConfig(**EXPERTS, head_dim=2)))


@problem
def lora_on_experts():
    config = peft.LoraConfig(r=1, target_modules=["q_proj"], target_parameters=["gate_up_proj"])
    return language_model(peft.get_peft_model(mixtral().model, config))


@problem
def question_answering():
    """One answer ends beyond the text, so the two means divide by different counts."""
    starts, ends = torch.tensor([1, 0, 2, 1]), torch.tensor([3, 9, 2, 2])
    batch = text() | {"start_positions": starts, "end_positions": ends}
    del batch["labels"]
    counted = ends.masked_fill(ends >= LENGTH, -100)
    return OwnLoss(
        hf.BertForQuestionAnswering(hf.BertConfig(**SMALL)),
        batch,
        lambda out: [(0.5, out.start_logits, starts), (0.5, out.end_logits, counted)],
    )


@problem
def two_heads():
    batch = text() | {"next_sentence_label": torch.tensor([0, 1, 1, 0])}
    return OwnLoss(
        hf.BertForPreTraining(hf.BertConfig(**SMALL)),
        batch,
        lambda out: [
            (1, out.prediction_logits, batch["labels"]),
            (1, out.seq_relationship_logits, batch["next_sentence_label"]),
        ],
    )


@problem
def picked_rows():
    """ELECTRA hands its loss the real tokens' logits alone."""
    batch = text() | {"labels": torch.randint(2, (N, LENGTH))}
    targets = batch["labels"].double().masked_fill(batch["attention_mask"] == 0, torch.nan)
    model = hf.ElectraForPreTraining(hf.ElectraConfig(**SMALL, embedding_size=2))
    return OwnLoss(model, batch, lambda out: [(1, out.logits, targets)])


@problem
def shared_projections():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 4}
    config = hf.DebertaV2Config(
        **SMALL, **relative, pooler_hidden_size=4, norm_rel_ebd="layer_norm", share_att_key=True
    )
    batch = text() | {"labels": torch.tensor([0, 1, 1, 0])}
    model = hf.DebertaV2ForSequenceClassification(config)
    return OwnLoss(model, batch, lambda out: [(1, out.logits, batch["labels"])])


@problem
def class_token():
    sizes = {key: SMALL[key] for key in list(SMALL)[1:5]}
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=4, patch_size=2, **sizes))
    batch = {"pixel_values": torch.randn(N, 3, 4, 4).double(), "labels": torch.arange(N) % 2}
    return OwnLoss(model, batch, lambda out: [(1, out.logits, batch["labels"])])
