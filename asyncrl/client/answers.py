"""From an answer's parts to a result or an error."""

import numpy as np

from asyncrl.errors import from_failure
from asyncrl.nests.codec import decode
from asyncrl.nests.nest import Nest, map_leaves
from asyncrl.nests.plans import Stacked
from asyncrl.nests.rows import stack_or_list
from asyncrl.protocol.frames import Part


def error_of(part: Part) -> Exception:
    return from_failure(decode([part.payload]))


def whole_output(parts: list[Part]) -> Nest:
    """The result of a `many`. Raises its error."""
    batches: list[Nest] = []
    rows: list[Nest] = []
    for part in parts:
        count = part.rows
        plan = part.plan
        payload = part.payload
        if plan is None:
            raise error_of(part)
        if isinstance(plan, Stacked):
            batches.append(plan.gather([plan.open(payload, count)], count))
        else:
            rows.extend(plan.read(payload, count))  # It may be an array, which += would add.
    if not batches:
        return stack_or_list(rows)
    if len(batches) == 1:
        return batches[0]
    return map_leaves(lambda *arrays: np.concatenate(arrays), *batches)
