"""The bare 24-layer network in ncnn, written out in ncnn's own two files."""

from pathlib import Path

import numpy as np
from torch import nn

from benchmarks.alternatives import Array, Network
from yolo_deploy.backends.folding import fold_batch_norms

FP32_FOLLOWS = bytes(4)


def in_ncnn(network: nn.Module, folder: Path) -> Network:
    import ncnn

    _write(fold_batch_norms(network, (1, 3, 448, 448)), folder)
    net = ncnn.Net()
    net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    net.load_param(str(folder / "net.param"))
    net.load_model(str(folder / "net.bin"))
    last = net.output_names()[0]

    def run(planes: Array) -> Array:
        with net.create_extractor() as extractor:
            extractor.input("0", ncnn.Mat(planes[0]))
            return np.array(extractor.extract(last)[1])[None]

    return run


def _write(network: nn.Module, folder: Path) -> None:
    layers = [["Input"]]
    with (folder / "net.bin").open("wb") as weights:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                shape = f"1={layer.kernel_size[0]} 3={layer.stride[0]} 4={layer.padding[0]}"
                layers.append(
                    ["Convolution", f"0={layer.out_channels} {shape} 5=1 6={layer.weight.numel()}"]
                )
            elif isinstance(layer, nn.Linear):
                layers.append(
                    ["InnerProduct", f"0={layer.out_features} 1=1 2={layer.weight.numel()}"]
                )
            elif isinstance(layer, nn.MaxPool2d):
                layers.append(["Pooling", "0=0 1=2 2=2"])
            elif isinstance(layer, nn.LeakyReLU):  # fused into the layer before, as ncnn's tools do
                layers[-1].append(f"9=2 -23310=1,{layer.negative_slope}")
            if isinstance(layer, nn.Conv2d | nn.Linear):
                arrays = (part.detach().numpy().tobytes() for part in (layer.weight, layer.bias))
                weights.writelines([FP32_FOLLOWS, *arrays])
    lines = ["7767517", f"{len(layers)} {len(layers)}"]
    for index, (kind, *settings) in enumerate(layers):
        wiring = f"1 1 {index - 1} {index}" if index else "0 1 0"
        lines.append(" ".join([kind, f"layer{index}", wiring, *settings]))
    (folder / "net.param").write_text("\n".join(lines) + "\n")
