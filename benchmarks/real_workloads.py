"""Hugging Face models on streams of random batches, each of another size and length."""

from dataclasses import dataclass

import peft
import torch
import transformers
from torch import nn
from torch.nn import functional as F


@dataclass
class Stream:
    model: nn.Module
    batches: list[dict]

    @property
    def trained(self):
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}


def logits_and_targets(model, batch):
    """(N, T, C) and (N, T), as the peers need them. `model` may be any function of keywords."""
    logits = model(**{key: x for key, x in batch.items() if key != "labels"}).logits
    if logits.ndim == 2:
        return logits[:, None], batch["labels"][:, None]
    return logits, F.pad(batch["labels"][:, 1:], (0, 1), value=-100)


def sample_losses(model, batch):
    logits, targets = logits_and_targets(model, batch)
    terms = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return terms.view_as(targets).sum(1)


def _text(words, samples, length):
    ids = torch.randint(words, (samples, length))
    mask = (torch.arange(length) < torch.linspace(length, length // 2, samples)[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _images(samples, side):
    images = torch.randn(samples, 3, side, side)
    return {"pixel_values": images, "labels": torch.randint(10, (samples,))}


def _poisson(mean, count):
    return torch.poisson(torch.full((count,), float(mean))).long().tolist()


def llama():
    config = transformers.LlamaConfig(
        vocab_size=4000,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    shapes = (8, 96), (6, 131), (9, 74), (7, 110)
    return transformers.LlamaForCausalLM(config), [_text(4000, *shape) for shape in shapes]


def lora():
    model, batches = llama()
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config), batches


def vit():
    config = transformers.ViTConfig(
        image_size=64,
        patch_size=8,
        hidden_size=192,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=3,
        num_labels=10,
    )
    return transformers.ViTForImageClassification(config), [
        _images(n, 64) for n in (16, 13, 18, 15)
    ]


def smollm2():
    """In float32, as this CPU has no kernels for the bfloat16 that the weights are stored in."""
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, [_text(model.config.vocab_size, *shape) for shape in ((2, 61), (3, 43))]


def private_cnn():

    class Classifier(nn.Sequential):
        def forward(self, pixel_values, labels=None):
            logits = super().forward(pixel_values)
            loss = None if labels is None else F.cross_entropy(logits, labels)
            return transformers.modeling_outputs.ImageClassifierOutput(loss, logits)

    layers = []
    for inputs, outputs in (3, 32), (32, 64), (64, 64), (64, 128):
        layers += nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)
    model = Classifier(*layers, nn.Flatten(), nn.Linear(512, 10))
    return model, [_images(n, 32) for n in _poisson(64, 8)]


def private_bert():
    config = transformers.BertConfig(
        vocab_size=8000,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=2,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    batches = [_text(8000, n, 20 + 3 * i) for i, n in enumerate(_poisson(32, 8))]
    for batch in batches:  # Opacus needs a row of positions for each sample.
        shape = batch["input_ids"].shape
        batch["position_ids"] = torch.arange(shape[1]).repeat(shape[0], 1)
        batch["labels"] = torch.randint(2, shape[:1])
    return transformers.BertForSequenceClassification(config), batches


BUILDERS = {f.__name__: f for f in (llama, lora, vit, smollm2, private_cnn, private_bert)}


def load(name, device="cpu"):
    torch.manual_seed(0)
    model, batches = BUILDERS[name]()
    on_device = [{key: x.to(device) for key, x in batch.items()} for batch in batches]
    return Stream(model.eval().to(device), on_device)
