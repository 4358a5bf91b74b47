"""Generates text with a language model, whose key-value cache stays in a stream.

    python examples/generate_text.py "Once upon a time"

It needs torch and transformers. The first run downloads the model, and exports one step of it to decoder.onnx.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import tilewright as tw

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class DecoderStep(torch.nn.Module):
    """Takes new tokens and each layer's past keys and values. Gives the next token's logits and the longer caches."""

    def __init__(self, name):
        super().__init__()
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        self.network = transformers.AutoModelForCausalLM.from_pretrained(name, **options)

    def forward(self, tokens, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        columns = torch.arange(past[0].shape[2] + tokens.shape[1])
        positions = columns[past[0].shape[2] :]
        mask = torch.where(columns <= positions[:, None], 0, -torch.inf)[None, None]
        step = self.network(
            tokens, position_ids=positions[None], attention_mask=mask, past_key_values=cache, logits_to_keep=1
        )
        return step.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def export_decoder(name, path):
    """Writes a model's step as an ONNX file, with the inputs tokens, past0, ... and the outputs logits, next0, ..."""
    step = DecoderStep(name).eval()
    tokens = torch.zeros(1, 2, dtype=torch.int64)
    past = [
        part.detach() for layer in step.network(tokens).past_key_values.layers for part in (layer.keys, layer.values)
    ]
    axes = {"tokens": {1: "new"}} | {f"past{n}": {2: "seen"} for n in range(len(past))}
    outputs = ["logits", *(f"next{n}" for n in range(len(past)))]
    torch.onnx.export(
        step, (tokens, *past), path, input_names=list(axes), output_names=outputs, dynamic_axes=axes, dynamo=False
    )


def empty_cache(inputs):
    """Returns the cache before the first token."""
    return {own.name: np.zeros([0 if n == "seen" else n for n in own.shape], np.float32) for own in inputs[1:]}


def generate(model, tokens, count):
    """Yields the likeliest token after a prompt, again and again."""
    cache = empty_cache(model.inputs)
    stream = model.stream({name.replace("past", "next"): name for name in cache}, cache)
    for _ in range(count):
        (logits,) = stream.run(["logits"], {"tokens": np.int64([tokens])})
        tokens = [int(logits.argmax())]
        yield tokens[0]


if __name__ == "__main__":
    if not (path := Path("decoder.onnx")).exists():
        export_decoder(NAME, path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    prompt = " ".join(sys.argv[1:]) or "A compiler is"
    print(prompt + tokenizer.decode(list(generate(tw.load_onnx(path), tokenizer.encode(prompt), 60))))
