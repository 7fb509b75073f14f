"""Compares the tuner's signal with the true speed of PyTorch workloads. It changes no setting.

Usage: python3 hardware.py AUTO_SIGNAL_BINARY

Each workload runs in two variants with the same kernels. Zeros draw less power than random data,
so a GPU at its power limit runs them faster; a pause after each step makes it slower.
"""

import json
import random
import statistics
import subprocess
import sys
import time

import numpy
import torch
import torchvision

WINDOW_S = 4
SETTLE_S = 1
SAMPLER_COUNT = 8
MAIN_WINDOW_COUNT = 8
VARIANT_WINDOW_COUNT = 2
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


def build_training(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def run_step():
        optimizer.zero_grad()
        model(inputs).float().square().mean().backward()
        optimizer.step()

    return run_step, [inputs, *model.parameters()]


def build_transformer():
    layer = torch.nn.TransformerEncoderLayer(
        4096, 32, 16384, 0.0, batch_first=True, **ON_GPU
    )
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    return build_training(model, torch.randn(4, 2048, 4096, **ON_GPU))


def build_resnet():
    model = torchvision.models.resnet50().to(
        memory_format=torch.channels_last, **ON_GPU
    )
    inputs = torch.randn(256, 3, 224, 224, **ON_GPU).to(
        memory_format=torch.channels_last
    )
    return build_training(model, inputs)


def build_matrix_product():
    left, right = torch.randn(2, 8192, 8192, **ON_GPU)
    return lambda: [left @ right for _ in range(32)], [left, right]


def build_small_lstm():
    model = torch.nn.LSTM(64, 128, 2).cuda()
    inputs = torch.randn(100, 16, 64, device="cuda")
    return lambda: [model(inputs)[0].sum().backward() for _ in range(8)], []


def run_windows(run_step, window_count, max_pause_s=0.0):
    """Returns the whole windows that the run covers, and the time at which each step ended."""
    first_window = int(time.time() + 1) // WINDOW_S + 1
    end_times = []
    while time.time() < (first_window + window_count) * WINDOW_S + 0.1:
        run_step()
        torch.cuda.synchronize()
        end_times.append(time.time())
        if max_pause_s:
            time.sleep(random.uniform(0, max_pause_s))
    return range(first_window, first_window + window_count), end_times


def compute_speeds(windows, end_times):
    """Steps per second in the part of each window that the sampler measures."""

    def count_steps(at_time):
        return numpy.interp(at_time, end_times, range(len(end_times)))

    return {
        window: (
            count_steps((window + 1) * WINDOW_S)
            - count_steps(window * WINDOW_S + SETTLE_S)
        )
        / (WINDOW_S - SETTLE_S)
        for window in windows
    }


def measure_workload(build, variant):
    run_step, tensors = build()
    for _ in range(10):
        run_step()
    main_speeds = compute_speeds(*run_windows(run_step, MAIN_WINDOW_COUNT))
    if variant == "zeros":
        for tensor in tensors:
            tensor.data.zero_()
    max_pause_s = 0.02 if variant == "pauses" else 0.0
    return main_speeds, compute_speeds(
        *run_windows(run_step, VARIANT_WINDOW_COUNT, max_pause_s)
    )


def print_row(name, main_speeds, variant_speeds, samples):
    def compute_change(read):
        means = [
            statistics.mean(
                read(samples[w], speed) for w, speed in speeds.items() if w in samples
            )
            for speeds in (main_speeds, variant_speeds)
        ]
        return f"{100 * (means[1] / means[0] - 1):+.1f}%"

    bandwidths = [samples[w]["activity"]["memory"] for w in main_speeds if w in samples]
    ratios = [
        samples[w]["activity"]["memory"] / s
        for w, s in main_speeds.items()
        if w in samples
    ]
    # Each window against the mean of its two neighbours, which cancels a drift.
    costs = [
        100 * (1 - 2 * speed / (main_speeds[w - 1] + main_speeds[w + 1]))
        for w, speed in main_speeds.items()
        if w in samples and w - 1 in main_speeds and w + 1 in main_speeds
    ]
    cells = [
        name,
        f"{100 * statistics.mean(bandwidths):.2f}%",
        compute_change(lambda _, speed: speed),
        compute_change(lambda sample, _: sample["activity"]["memory"]),
        compute_change(
            lambda sample, _: sample["activity"]["compute"] * sample["clock_mhz"]
        ),
        f"{100 * statistics.stdev(ratios) / statistics.mean(ratios):.2f}%",
        f"{statistics.mean(costs):+.2f}% ± {2 * statistics.stdev(costs) / len(costs) ** 0.5:.2f}",
    ]
    print("|", " | ".join(cells), "|")


def main():
    workloads = [
        ("Transformer training", build_transformer, "zeros"),
        ("Matrix product", build_matrix_product, "zeros"),
        ("ResNet-50 training", build_resnet, "pauses"),
        ("Small LSTM", build_small_lstm, "pauses"),
    ]
    command = [sys.argv[1], "libnvidia-ml.so.1", str(SAMPLER_COUNT)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sampler:
        try:
            first_line = sampler.stdout.readline()
            if not first_line or not json.loads(first_line)["sample"]:
                sys.exit(
                    f"the sampler printed {first_line!r}; exit status {sampler.poll()}"
                )
            results = [
                measure_workload(build, variant) for _, build, variant in workloads
            ]
        finally:
            sampler.terminate()
        lines = [json.loads(line) for line in sampler.stdout]
    print(json.dumps({"speeds": results, "samples": lines}), file=sys.stderr)
    samples = {line["window"]: line["sample"] for line in lines if line["sample"]}
    print(
        torch.cuda.get_device_name(), f"{len(samples)} of {len(lines)} windows sampled"
    )
    print(
        "| Workload | Bandwidth | True speed | Memory signal | Compute signal | Window error | Cost |"
    )
    for (name, _, variant), speeds in zip(workloads, results, strict=True):
        print_row(f"{name}, {variant}", *speeds, samples)
    cpu_pct = 100 * statistics.mean(line["cpu_s"] for line in lines) / WINDOW_S
    print(f"{SAMPLER_COUNT} samplers use {cpu_pct:.2f}% of one core")


if __name__ == "__main__":
    main()
