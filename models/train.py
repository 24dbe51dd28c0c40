"""Train a detector on generated scenes and export it: `python models/train.py yolo|mask_rcnn`."""

import argparse
from pathlib import Path

import numpy as np
import torch
from mask_rcnn import ShapesMaskRcnn
from rich.progress import track
from yolo import ShapesYolo

from onnxpost.scenes import generate_scene

# Each with its images a step, and its steps.
DETECTORS = {"yolo": (ShapesYolo, 16, 5000), "mask_rcnn": (ShapesMaskRcnn, 4, 7000)}
# Tests, docs and the demo use seeds below this one, which training never sees.
FIRST_TRAINING_SEED = 1_000_000
TRAINING_SCENES = 6000


def train(name: str, steps: int | None, folder: Path) -> None:
    architecture, batch_size, usual_steps = DETECTORS[name]
    steps = steps or usual_steps
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the order of summation, and so the weights, depend on it
    rng = np.random.default_rng(0)
    scenes = [generate_scene(FIRST_TRAINING_SEED + index) for index in range(TRAINING_SCENES)]
    detector = architecture().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(detector.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for step in track(range(steps), "Training"):
        batch = [scenes[index] for index in rng.integers(len(scenes), size=batch_size)]
        pixels = np.stack([scene.image[..., rng.permutation(3)] for scene in batch])
        loss = detector.loss(torch.tensor(pixels).permute(0, 3, 1, 2) / 255, batch)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(detector.parameters(), 10)
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    detector.eval().export(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=DETECTORS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    train(**vars(parser.parse_args()))
