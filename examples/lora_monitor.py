"""A LoRA run under the Hugging Face `Trainer`, with its sharpness and gradient noise.

It fine-tunes on the text of Python's own manual. The callback is all that camber adds.

    python -m examples.lora_monitor [--small] [--model NAME] [--plot lora.png]
"""

import tempfile
from pydoc_data.topics import topics

import torch
import transformers
from peft import LoraConfig, get_peft_model

from camber.integrations.transformers import CurvatureCallback
from examples.common import parser


def load(name, length=16):
    """A model with adapters, and the text in pieces. Without a `name`, a small one for bytes."""
    torch.manual_seed(0)
    text = " ".join(" ".join(topics.values()).split())
    if name is None:
        config = transformers.GPT2Config(
            vocab_size=128, n_positions=length, n_embd=16, n_layer=1, n_head=2
        )
        model, tokens = transformers.GPT2LMHeadModel(config), list(text.encode("ascii", "ignore"))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, length, length)
    adapters = LoraConfig(r=4, fan_in_fan_out=True, lora_dropout=0.05, task_type="CAUSAL_LM")
    return get_peft_model(model, adapters), [{"input_ids": row, "labels": row} for row in rows]


def train(model, data, callbacks, steps, batch_size=64):
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch_size,
            learning_rate=3e-3,
            lr_scheduler_type="constant",
            save_strategy="no",
            report_to=[],
        )
        transformers.Trainer(model, settings, train_dataset=data, callbacks=callbacks).train()


def main(argv=None):
    options = parser(__doc__, plot=True)
    options.add_argument("--model", default="distilbert/distilgpt2")
    arguments = options.parse_args(argv)
    callback = CurvatureCallback(every=10 if arguments.small else 100)
    model, data = load(None if arguments.small else arguments.model)
    train(model, data, [callback], 41 if arguments.small else 1001)
    if arguments.plot:
        callback.monitor.plot(arguments.plot)
    return callback.monitor.history


if __name__ == "__main__":
    main()
