"""The sharpness of distilgpt2 as downloaded, on padded text.

The model has 82 million parameters, ties its embedding to its head and uses fused attention.
None of that needs a change. The sentences are model-written.

    python -m examples.gpt2_sharpness [--small]
"""

import torch
import transformers

import camber
from examples.common import parser

NAME = "distilbert/distilgpt2"
TEXTS = [
    "The river rose overnight and closed the only road into town.",
    "Add the flour slowly, and stir until the sauce thickens.",
    "Prices fell for the third month in a row.",
    "She missed the last train, so she walked home along the canal.",
    "A prime number has exactly two divisors.",
    "The committee will publish its report in the spring.",
    "Purple Tuesday swallows the of quickly.",
    "It rained.",
]


def load(small):
    """The model, and the texts as one padded batch."""
    if small:
        config = transformers.GPT2Config(n_positions=16, n_embd=8, n_layer=2, n_head=2)
        config.vocab_size = 128
        model = transformers.GPT2LMHeadModel(config).eval()
        lengths = torch.tensor([len(text.split()) for text in TEXTS])
        mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
        batch = {"input_ids": torch.randint(128, mask.shape), "attention_mask": mask}
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return model, batch


def main(argv=None):
    arguments = parser(__doc__).parse_args(argv)
    torch.manual_seed(0)
    model, batch = load(arguments.small)
    objective = camber.Objective(model, camber.CausalLMLoss(), batch)
    print(objective)

    hessian = camber.Hessian(objective)
    top = camber.eigh(hessian, 3, tol=1e-2)
    print(top)
    values = top.values
    del top  # each eigenvector is as large as the model

    body = model.transformer
    layers = {"wte": body.wte, "wpe": body.wpe, "ln_f": body.ln_f}
    layers |= {f"h.{i}": block for i, block in enumerate(body.h)}
    traces = {name: camber.trace(hessian.block(layer), 12) for name, layer in layers.items()}
    del hessian  # and its graphs

    squares, kfac = camber.collect(objective, camber.SampleSquaredNorms(), camber.KFAC())
    kfac_traces = {name: float(kfac.block(layer).trace()) for name, layer in layers.items()}
    print("layer       Hessian trace  KFAC trace")
    for name, trace in traces.items():
        print(f"{name:6}{trace.value:10.4g} ± {trace.stderr:<8.2g}{kfac_traces[name]:10.4g}")

    norms = sum(squares.values()).sqrt()
    print("gradient norm of each text")
    for norm, text in zip(norms, TEXTS, strict=True):
        print(f"{norm:8.2f}  {text}")
    return {"eigenvalues": values, "traces": traces, "kfac_traces": kfac_traces, "norms": norms}


if __name__ == "__main__":
    main()
