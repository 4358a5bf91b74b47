"""Varies the description of a chip, and shows what each change does to a small network. It needs onnx."""

from dataclasses import replace

import numpy as np
from onnx import numpy_helper, parser

import tilewright as tw

network = parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    feed_forward (float16[64, 256] x) => (float16[64, 256] y) {
        wide = MatMul(x, up)
        active = Relu(wide)
        narrow = MatMul(active, down)
        y = Add(narrow, x)
    }""")
generator = np.random.default_rng(0)
for name, shape in ("up", (256, 512)), ("down", (512, 256)):
    network.graph.initializer.append(numpy_helper.from_array(np.float16(generator.normal(0, 0.05, shape)), name))
feeds = {"x": np.float16(generator.normal(size=(64, 256)))}

base = replace(tw.chip("davinci"), cores=4)
slow_loads = [replace(link, bytes_per_cycle=32) if link.source == "GM" else link for link in base.links]
few_sums = [replace(memory, capacity=4096) if memory.name == "L0C" else memory for memory in base.memories]
variants = {
    "4 cores": base,
    "loads at a quarter of the rate": replace(base, links=slow_loads),
    "4 KiB of accumulators": replace(base, memories=few_sums),
    "16 cores": replace(base, cores=16),
}

for change, chip in variants.items():
    report = tw.load_onnx(network, target=chip, simulate=True).compile(feeds).profile(feeds)
    print(f"{change:32}{report.cycles:6} cycles, {report.share_of_peak:4.0%} of the peak")
