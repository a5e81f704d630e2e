"""Forecast with an exported model, using ONNX Runtime and NumPy alone.

    latent-ssm export runs/pendulum -o onnx
    python examples/run_onnx.py onnx episode.npz states.npy

The .npz file holds one episode: `observations` [T + 1, ...] and, if the model has inputs,
`actions` [T, ...]. Its first observations fix the state, and its later actions drive the forecast.
The states go to the file, and the forecast of each sensor and label is printed.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime


def forecast(folder, episode):
    """The states [H, D] that follow the first `history` observations, and [H] for each name."""
    about = json.loads((folder / "model.json").read_text())
    encoder, step, output = (
        onnxruntime.InferenceSession(folder / f"{name}.onnx")
        for name in ("encoder", "step", "output")
    )
    history, inputs = about["history"], about["inputs"]["encoder.onnx"]
    length = len(episode[next(iter(inputs))])
    arrays = {**episode, "dts": np.full(length - 1, about["dt"])}
    arrays = {name: arrays[name].astype(spec["dtype"])[None] for name, spec in inputs.items()}

    past = {name: arrays[name][:, : spec["shape"][1]] for name, spec in inputs.items()}
    (state,) = encoder.run(None, past)
    states = []
    for k in range(history - 1, length - 1):
        action = {"action": arrays["actions"][:, k]} if "actions" in arrays else {}
        (state,) = step.run(None, {"state": state, "dt": arrays["dts"][:, k], **action})
        states.append(state[0])

    feed = {"state": np.array(states)}
    if "actions" in arrays:  # each state's output takes the next action, and the last is held
        feed["action"] = arrays["actions"][0, [*range(history, length - 1), -1]]
    columns = {}
    for kind, names in (("sensors", about["sensor_names"]), ("labels", about["label_names"])):
        if names:
            columns |= dict(zip(names, output.run([kind], feed)[0].T, strict=True))
    return feed["state"], columns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("folder", "episode", "output"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    states, columns = forecast(arguments.folder, np.load(arguments.episode))
    np.save(arguments.output, states)
    for name, values in columns.items():
        print(f"{name}: {values.tolist()}")
    print(f"Wrote {len(states)} states to {arguments.output}")
