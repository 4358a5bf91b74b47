"""Work whose shapes change with every call: sentences of many lengths, and generating text."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from importlib import import_module
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks import models, precision

PROMPT = np.arange(1000, 1200)
REPLY = np.arange(2000, 2048)


@dataclass(frozen=True)
class Service:
    """It stands for a `Case` in a race."""

    arguments: Callable
    ours: Callable
    peers: dict[str, Callable]
    target: float
    check: Callable | None = None
    restore = False
    compared = staticmethod(np.asarray)


def sentences(generator):
    """Most requests are one sentence, and some are small batches."""
    requests = []
    for _ in range(40):
        ids = generator.integers(1000, 20000, (generator.choice([1, 1, 1, 3, 6]), generator.integers(4, 128)))
        requests.append({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    return import_module("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), requests


def serve(load, path, requests):
    run = load(path)
    # OpenVINO writes each run's output into the same memory.
    return lambda: np.concatenate([run(feeds)[0][:, 0].copy() for feeds in requests])


def _example():
    return import_module("examples.generate_text")


def _export_decoder(path):
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        _example().export_decoder(_example().NAME, draft := Path(scratch, path.name))
        draft.replace(path)


def decoder(prompt_length, _):
    models.FOLDER.mkdir(parents=True, exist_ok=True)
    if not (path := models.FOLDER / "smollm2-decoder.onnx").exists():
        models.elsewhere(_export_decoder, path)
    return path, [np.resize(PROMPT, (1, prompt_length)), *REPLY.reshape(-1, 1, 1)]


def four_bit_decoder(generator):
    path, steps = decoder(len(PROMPT), generator)
    return precision.converted(precision.four_bits, path, None), steps


def check_four_bits(ours, theirs):
    precision.check_errors(ours, theirs, decode_in_onnxruntime(*decoder(len(PROMPT), None))())


def decode_in_a_stream(path, steps):
    model = tw.load_onnx(path, progress=False)
    cache = _example().empty_cache(model.inputs)

    def run():
        stream = model.stream({name.replace("past", "next"): name for name in cache}, cache)
        return [stream.run(["logits"], {"tokens": tokens}) for tokens in steps][-1]

    return run


def decode_in_onnxruntime(path, steps):
    session = models.session_of(path)
    cache = _example().empty_cache(session.get_inputs())

    def run():
        past = cache.values()
        for tokens in steps:
            logits, *past = session.run(None, {"tokens": tokens, **dict(zip(cache, past, strict=True))})
        return logits

    return run


def generate(backend, name):
    """Transformers' own `generate`, through `torch.compile`, or without a backend in eager mode."""
    torch = import_module("torch")
    network = import_module("transformers").AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    if backend:
        network.forward = wraps(network.forward)(partial(torch.compile(network.forward, backend=backend)))
    prompt = torch.from_numpy(PROMPT[None])
    options = {"min_new_tokens": len(REPLY), "max_new_tokens": len(REPLY), "do_sample": False, "pad_token_id": 0}
    return lambda: network.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def _generating(name):
    return Service(lambda _: [name], partial(generate, "tilewright"), {"eager": partial(generate, None)}, 2)


SUITES = {
    "serving": {
        "sentences": Service(
            sentences,
            partial(serve, models.tilewright),
            {"onnxruntime": partial(serve, models.onnxruntime), "openvino": partial(serve, models.openvino)},
            1.1,
        ),
        **{
            f"decode-smollm2-{length}": Service(
                partial(decoder, length), decode_in_a_stream, {"onnxruntime": decode_in_onnxruntime}, 1.5
            )
            for length in (200, 1000)
        },
        "decode-smollm2-4-bits": Service(
            four_bit_decoder, decode_in_a_stream, {"onnxruntime": decode_in_onnxruntime}, 2, check_four_bits
        ),
        "generate-distilgpt2": _generating("distilbert/distilgpt2"),
        "generate-smollm2": _generating("HuggingFaceTB/SmolLM2-135M-Instruct"),
    }
}
