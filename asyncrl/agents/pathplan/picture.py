"""A picture of one episode."""

import io
import math

import numpy as np
from matplotlib.figure import Figure

from asyncrl.agents.pathplan.world import Walk, World


def draw(world: World, walk: Walk) -> bytes:
    """A PNG of the path over the field, the belief's mean and its deviation."""
    count = len(world.nodes)
    side = math.isqrt(len(world.grid))
    panels = {
        "Field": world.field(world.grid),
        "Mean": walk.belief.mean[count:],
        f"Deviation (trace {world.trace(walk):.2f})": np.sqrt(walk.belief.variance[count:]),
    }
    figure = Figure(figsize=(9, 3.2))
    for axes, (title, values) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(values.reshape(side, side), origin="lower", extent=(0, 1, 0, 1), vmin=0, vmax=1)
        axes.plot(*world.nodes.T, ".", color="grey")
        axes.plot(*world.nodes[list(walk.path)].T, color="white")
        axes.plot(*world.nodes[0], "ro", *world.nodes[1], "r*")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()
