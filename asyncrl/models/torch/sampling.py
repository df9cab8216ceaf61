"""Drawing moves inside a model, so that its logits never leave the device."""

import torch
from torch import Tensor


def sample_top_p(
    logits: Tensor, temperature: Tensor | float = 1.0, top_p: Tensor | float = 1.0
) -> Tensor:
    """Draw along the last axis, from the fewest likeliest choices whose chances add up to `top_p`.

    Both settings are numbers, or have one for each row. A temperature of 0 takes the likeliest.
    """
    temperature, top_p = (_for_rows(setting, logits) for setting in (temperature, top_p))
    ranked, choices = logits.float().sort(dim=-1, descending=True, stable=True)
    if not (logits.is_cuda and torch.cuda.is_current_stream_capturing()):
        _check(ranked[..., 0], temperature, top_p)
    is_greedy = temperature == 0
    chances = ((ranked - ranked[..., :1]) / temperature.masked_fill(is_greedy, 1)).softmax(-1)
    ends = chances.cumsum(-1)
    is_kept = (ends - chances < top_p) & (chances > 0) & ~is_greedy
    drawn = torch.rand_like(ends[..., :1]) * (ends * is_kept).amax(-1, keepdim=True)
    rank = (is_kept & (ends < drawn)).sum(-1, keepdim=True)
    return choices.gather(-1, rank).squeeze(-1)


def _check(highest: Tensor, temperature: Tensor, top_p: Tensor) -> None:
    """Refuse bad logits and settings.

    NaN sorts highest, so each row's highest logit shows any NaN.
    """
    checks = {
        "each row of logits needs a finite one, and no NaN or +inf": highest.isfinite(),
        "temperature must be finite, and 0 or more": temperature.isfinite() & (temperature >= 0),
        "top_p must be over 0, and at most 1": (top_p > 0) & (top_p <= 1),
    }
    verdicts = torch.stack([holds.all() for holds in checks.values()]).tolist()  # One wait.
    for rule, holds in zip(checks, verdicts, strict=True):
        if not holds:
            raise ValueError(rule)


def _for_rows(setting: Tensor | float, logits: Tensor) -> Tensor:
    if not isinstance(setting, Tensor):
        return logits.new_full((), setting, dtype=torch.float32)
    return setting.float().reshape(*setting.shape, *[1] * (logits.ndim - setting.ndim))
