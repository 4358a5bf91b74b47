"""Published networks, beside ONNX Runtime and OpenVINO. They are downloaded and exported through Transformers."""

import multiprocessing
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import platformdirs

import tilewright as tw
from tilewright.targets.host import thread_count

FOLDER = platformdirs.user_cache_path("tilewright-benchmarks")


def picture(generator, batch=1):
    return {"pixel_values": generator.standard_normal((batch, 3, 224, 224), np.float32)}


def sentence(generator, batch=1):
    ids = generator.integers(1000, 20000, (batch, 128))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def published(kind, name):
    return lambda: getattr(import_module("transformers"), kind).from_pretrained(name)


def random_mobilenet():
    """Its statistics come from one batch, without which its activations would fade to zero."""
    torch, transformers = import_module("torch"), import_module("transformers")
    torch.manual_seed(0)
    network = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 224, 224)], network)
    return network


NETWORKS = {
    "resnet-50": (published("AutoModelForImageClassification", "microsoft/resnet-50"), picture),
    "mobilenet-v2": (random_mobilenet, picture),
    "minilm": (published("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"), sentence),
    "bert-base": (published("AutoModel", "google-bert/bert-base-uncased"), sentence),
    "vit-base": (published("AutoModelForImageClassification", "google/vit-base-patch16-224"), picture),
}
NETWORKS |= {
    f"{name}-batch-8": (NETWORKS[name][0], partial(NETWORKS[name][1], batch=8))
    for name in ("resnet-50", "mobilenet-v2", "minilm")
}


def torch_module(name, feeds):
    """It takes the feeds in order, and returns the network's first output."""
    torch = import_module("torch")

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = NETWORKS[name][0]()

        def forward(self, *inputs):
            return self.network(**dict(zip(feeds, inputs, strict=True)))[0]

    return Positional().eval(), tuple(torch.from_numpy(array) for array in feeds.values())


def _export(name, feeds, path):
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        draft = Path(scratch, path.name)
        import_module("torch").onnx.export(*torch_module(name, feeds), draft, input_names=list(feeds), dynamo=False)
        draft.replace(path)


def elsewhere(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def onnx_file(name, feeds):
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not (path := FOLDER / f"{name}.onnx").exists():
        elsewhere(_export, name, feeds, path)
    return path


def tilewright(path, **options):
    """Like its peers, it returns a function from feeds to the outputs."""
    return partial(tw.load_onnx(path, progress=False, **options).run, None)


def session_of(path):
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    options.log_severity_level = 3
    return runtime.InferenceSession(path, options)


def onnxruntime(path):
    return partial(session_of(path).run, None)


def openvino(path, precision="f32"):
    options = {
        "INFERENCE_NUM_THREADS": thread_count(),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
    }
    compiled = import_module("openvino").Core().compile_model(path, "CPU", options)
    return partial(compiled.create_infer_request().infer, share_inputs=True, share_outputs=True)


def in_runtime(load, name, feeds, **options):
    run = load(onnx_file(name, feeds), **options)
    return lambda: run(feeds)[0]


def in_torch(backend, name, feeds):
    """Through `torch.compile`, or without a backend in eager mode."""
    torch = import_module("torch")
    torch.set_num_threads(thread_count())
    module, tensors = torch_module(name, feeds)
    run = torch.no_grad(torch.compile(module, backend=backend) if backend else module)
    return lambda: run(*tensors)


@dataclass(frozen=True)
class Network:
    """It stands for a `Case` in a race."""

    name: str
    ours: Callable
    peers: dict[str, Callable]
    target: float
    restore = False
    compared = staticmethod(np.asarray)

    def arguments(self, generator):
        return self.name, NETWORKS[self.name][1](generator)


PEERS = {"onnxruntime": partial(in_runtime, onnxruntime), "openvino": partial(in_runtime, openvino)}
SUITES = {
    "models": {name: Network(name, partial(in_runtime, tilewright), PEERS, 1.05) for name in NETWORKS},
    "torch": {
        name: Network(
            name,
            partial(in_torch, "tilewright"),
            {"eager": partial(in_torch, None), "inductor": partial(in_torch, "inductor")},
            1.15,
        )
        for name in ("resnet-50", "bert-base")
    },
    "layouts": {
        name: Network(
            name,
            partial(in_runtime, tilewright),
            {"by operator": partial(in_runtime, tilewright, layouts="operator")},
            1,
        )
        for name in ("resnet-50", "mobilenet-v2")
    },
}
