"""Show what a dataset holds, in a few lines and in a picture."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure, SubFigure

from latent_ssm.data.description import Stream
from latent_ssm.data.hdf5 import DiskRows
from latent_ssm.data.missing import incomplete_sensors
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.files import Purpose, StrPath, replacing

SCAN_BYTES = 1 << 26  # of one stream; beyond this, its range comes from a sample
SCAN_BLOCKS = 64
MAX_LISTED = 12
MAX_CAMERAS = 3
MAX_TRACES = {"sensor": 6, "input": 3, "label": 2}
COLOURS = {"sensor": "#1f6fb2", "input": "#d9701a", "label": "#3a8f5c"}
FRAMES_SHOWN = 8
MAX_PLOTTED_ROWS = 100_000
MAX_POINTS = 2000


def summarise(data: Trajectories) -> list[tuple[str, str]]:
    """Headings, and what the dataset has under each."""
    description, lengths, intervals = data.description, data.lengths, data.intervals
    lines = [
        (
            "Episodes",
            f"{len(data):,}, of {_between(lengths.min(), lengths.max(), ',')} observations",
        ),
        ("Steps", f"{data.steps:,}, lasting {intervals.sum():.6g} s in all"),
    ]
    if len(intervals):
        dt = float(np.median(intervals[:: len(intervals) // MAX_PLOTTED_ROWS + 1]))
        low, high = intervals.min(), intervals.max()
        uneven = f", uneven from {low:.4g} to {high:.4g} s" if high - low > 0.01 * dt else ""
        lines.append(("Rate", f"{1 / dt:.5g} Hz (a step of {dt:.5g} s{uneven})"))
    shares = {name: float(known.mean()) for name, known in incomplete_sensors(data)}
    for stream in description.streams:
        low, high, whole = _range(data, data.streams[stream.name])
        suffix = f" {stream.name!r}" if description.named else ""
        if stream.kind == "image":
            height, width = stream.shape[:2]
            channels = {1: "grey", 3: "colour"}.get(stream.channels, f"{stream.channels} channels")
            texts = [f"{width}x{height}, {channels}, {_between(low.min(), high.max())}"]
        else:
            names = stream.column_names
            texts = _channels(names, low, high, stream.column_periods)
            texts = [t + _share(shares.get(name)) for t, name in zip(texts, names, strict=True)]
        heading = ("Camera" if stream.kind == "image" else "Sensors") + suffix
        lines += _under(heading, [text + ("" if whole else " (in a sample)") for text in texts])
    inputs = description.actions
    if inputs.discrete:
        lines.append(("Inputs", f"one of {inputs.size} choices"))
    elif inputs.size:
        applied = data.select(data.spans - [0, 1])  # an episode's last action is padding
        lines += _under(
            "Inputs", _channels(inputs.column_names, *_range(applied, data.actions)[:2])
        )
    else:
        lines.append(("Inputs", "none"))
    if labels := description.labels:
        low, high, _ = _range(data, data.labels)
        names, periods = tuple(label.name for label in labels), [label.period for label in labels]
        lines += _under("Labels", _channels(names, low, high, periods))
    if source := description.source:
        details = source.env_args | source.model_dump(include={"policy", "seed"}, exclude_none=True)
        lines.append(
            ("Source", ", ".join([source.env_id, *(f"{k}={v}" for k, v in details.items())]))
        )
    return lines


def _share(read: float | None) -> str:
    return "" if read is None else f", read in {min(100 * read, 99.9):.3g}% of the rows"


def _between(low: float, high: float, spec: str = "") -> str:
    """By default with enough digits to tell the two apart."""
    if low > high:
        return "no value"
    nearness = max(abs(low), abs(high)) / (high - low) if high > low else 1
    spec = spec or f".{4 + int(np.log10(max(nearness, 1)))}g"
    return f"{low:{spec}}" if low == high else f"{low:{spec}} to {high:{spec}}"


def _under(heading: str, texts: list[str]) -> list[tuple[str, str]]:
    if len(texts) > MAX_LISTED:
        texts = [*texts[: MAX_LISTED - 1], f"and {len(texts) - MAX_LISTED + 1} more"]
    return [("" if index else heading, text) for index, text in enumerate(texts)]


def _channels(
    names: Sequence[str], low: np.ndarray, high: np.ndarray, periods: Sequence[float | None] = ()
) -> list[str]:
    return [
        f"{name}: {_between(a, b)}" + (f", wraps every {period:.4g}" if period else "")
        for name, a, b, period in zip(names, low, high, periods or [None] * len(names), strict=True)
    ]


def _range(
    data: Trajectories, values: np.ndarray | DiskRows
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The least and greatest of each channel, and whether every row was read."""
    size = max(
        1, SCAN_BYTES // SCAN_BLOCKS // (int(np.prod(values.shape[1:])) * values.dtype.itemsize)
    )
    spans = data.spans.tolist()
    blocks = [
        slice(r, min(r + size, stop)) for start, stop in spans for r in range(start, stop, size)
    ]
    in_memory = isinstance(values, np.ndarray) and values.ndim == 2
    stride = 1 if in_memory else max(1, int(data.lengths.sum()) // (size * SCAN_BLOCKS))
    width = values.shape[1] if len(values.shape) == 2 else 1
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    for block in blocks[::stride]:
        columns = np.ascontiguousarray(values[block].reshape(-1, width).T)
        low = np.fmin(low, np.fmin.reduce(columns, 1))
        high = np.fmax(high, np.fmax.reduce(columns, 1))
    return low, high, stride == 1


def save_preview(data: Trajectories, path: StrPath) -> None:
    """Write a PNG of the longest episode: some frames, and its sensors, inputs and labels."""
    episode = int(data.lengths.argmax())
    start, stop = data.spans[episode].tolist()
    stop = min(stop, start + MAX_PLOTTED_ROWS)
    cameras = [stream for stream in data.description.streams if stream.kind == "image"]
    cameras, traces = cameras[:MAX_CAMERAS], _traces(data, start, stop)
    heights = [1.6] * len(cameras) + [0.5 + 1.05 * len(traces)] * bool(traces)
    style = rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9})
    with replacing(path, Purpose.PREVIEW) as scratch, style:
        figure = Figure(figsize=(10, sum(heights) + 0.35), layout="constrained")
        figure.suptitle(
            f"Episode {episode} of {len(data)}, counting from 0: {stop - start:,} observations"
        )
        panels = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
        for panel, stream in zip(panels, cameras, strict=False):
            _draw_frames(panel, data, stream, start, stop)
        if traces:
            _draw_traces(panels[-1], data.time[start:stop], traces)
        figure.savefig(scratch, format="png", dpi=100)


def _traces(data: Trajectories, start: int, stop: int) -> list[tuple[str, str, np.ndarray]]:
    """The role, name and values of the first few channels in each role."""
    description, sensors = data.description, []
    for stream in description.streams:
        if stream.kind == "vector":
            values, most = data.streams[stream.name], MAX_TRACES["sensor"]
            parts = [
                values[r : min(r + 4096, stop)][:, :most].copy() for r in range(start, stop, 4096)
            ]
            sensors += list(zip(stream.column_names, np.concatenate(parts).T, strict=False))
    actions = data.actions[start : stop - 1].reshape(stop - start - 1, description.actions.width)
    channels: dict[str, Iterable[tuple[str, np.ndarray]]] = {
        "sensor": sensors,
        "input": zip(description.actions.column_names, actions.T, strict=True),
        "label": zip(
            [label.name for label in description.labels], data.labels[start:stop].T, strict=True
        ),
    }
    return [
        (role, name, values)
        for role, found in channels.items()
        for name, values in list(found)[: MAX_TRACES[role]]
    ]


def _draw_frames(
    panel: SubFigure, data: Trajectories, stream: Stream, start: int, stop: int
) -> None:
    rows = np.unique(np.linspace(start, stop - 1, FRAMES_SHOWN).round().astype(int)).tolist()
    for index, (axes, row) in enumerate(
        zip(panel.subplots(1, len(rows), squeeze=False)[0], rows, strict=True)
    ):
        frame = np.atleast_3d(data.streams[stream.name][row : row + 1][0])
        span = 255 if frame.dtype == np.uint8 else stream.span
        frame = np.clip((frame - stream.black) / span, 0, 1)
        axes.imshow(frame if stream.channels == 3 else frame[..., -1], "gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[], xlabel=f"{data.time[row]:.4g} s")
        if index == 0 and data.description.named:
            axes.set_ylabel(stream.name[-20:])


def _draw_traces(
    panel: SubFigure, time: np.ndarray, traces: list[tuple[str, str, np.ndarray]]
) -> None:
    column = panel.subplots(len(traces), 1, sharex=True, squeeze=False)[:, 0]
    for axes, (role, name, values) in zip(column, traces, strict=True):
        style = "steps-post" if role == "input" else "default"
        axes.plot(
            *_thinned(time[: len(values)], values),
            color=COLOURS[role],
            linewidth=0.8,
            drawstyle=style,
        )
        axes.set_ylabel(f"{name[:20]}\n({role})")
        axes.margins(x=0)
    column[-1].set_xlabel("time (s)")
    panel.align_ylabels()


def _thinned(time: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Few enough points to draw quickly: the extremes of each stretch, so no spike is hidden."""
    time, values = time[~np.isnan(values)], values[~np.isnan(values)]
    if len(values) <= MAX_POINTS:
        return time, values
    firsts = np.arange(0, len(values), 2 * len(values) // MAX_POINTS)
    extremes = [ufunc.reduceat(values, firsts) for ufunc in (np.minimum, np.maximum)]
    return time[firsts].repeat(2), np.stack(extremes, axis=1).ravel()
