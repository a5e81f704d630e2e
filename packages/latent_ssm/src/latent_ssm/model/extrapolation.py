"""Say where inputs or coordinates go beyond those that a model was trained on."""

from torch import Tensor

from latent_ssm.model.network import Network

MARGIN = 0.05  # of the recorded range, since no recording holds the very extremes
ROUND_OFF = 1e-3  # of a standardised coordinate, which for a constant sensor has no range
MOST_NAMED = 3


def _excesses(values: Tensor, low: Tensor, high: Tensor, least: float = 0) -> dict[int, float]:
    """For each column of `values` [..., n] that is out of range, its farthest value."""
    rows = values.detach().flatten(0, -2).to(low) if values.ndim > 1 else values[None].to(low)
    excess, where = (low - rows).maximum(rows - high).nan_to_num(0).max(0)
    slack = (MARGIN * (high - low) + 1e-6 * high.abs().clamp(max=1)).clamp(min=least)
    return {i: float(rows[where[i], i]) for i in (excess > slack).nonzero()[:, 0].tolist()}


def _clause(name: str, value: float, low: float, high: float) -> str:
    digits = 4 if high - low > 0.01 * abs(high) else 12
    return (
        f"{name} reaches {value:.{digits}g}, where the data has {low:.{digits}g} to "
        f"{high:.{digits}g}"
    )


def beyond_data(model: Network, codes: Tensor | None, actions: Tensor | None = None) -> str | None:
    """A sentence on the coordinates [..., Q] and actions [..., m] that are out of range, if any."""
    clauses = []
    if actions is not None and actions.numel():
        inputs, low, high = model.description.actions, model.action_low, model.action_high
        for i, value in _excesses(actions, low, high).items():
            if not inputs.discrete:
                clauses.append(
                    _clause(inputs.column_names[i], value, *map(float, (low[i], high[i])))
                )
            elif value:
                clauses.append(f"the action {i} was never taken")
    lowest, highest = model.code_range
    outside = {} if codes is None else _excesses(codes, lowest, highest, ROUND_OFF)
    outside = {i: value for i, value in outside.items() if i not in model.layout.integrators}
    for index, sensor in model.sensors().items():
        if index in outside:
            values = (outside.pop(index), *model.code_range[:, index].tolist())
            clauses.append(_clause(sensor.name, *(sensor.scale * x + sensor.mean for x in values)))
    clauses += ["the machine goes where it was not recorded"] * bool(outside)
    if not clauses:
        return None
    more = f"; and {len(clauses) - MOST_NAMED} more" if len(clauses) > MOST_NAMED else ""
    return f"This goes beyond the training data: {'; '.join(clauses[:MOST_NAMED])}{more}."
