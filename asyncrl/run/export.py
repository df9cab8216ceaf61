"""Writing a run's greedy policy as ONNX."""

import contextlib
import importlib.util
import io
import logging
import warnings
from pathlib import Path
from typing import Any

from asyncrl.checkpoints.format import Checkpoint
from asyncrl.config.agents import default_key, hook_of
from asyncrl.config.schema import Config
from asyncrl.config.tables import suggest
from asyncrl.errors import ConfigError
from asyncrl.rollout.recorded import recorded_spaces

_OUTPUTS = ["action", "next_state"]


def export_policy(
    config: Config, checkpoint: Checkpoint, path: Path, key: str | None = None
) -> None:
    """Export on the CPU, whatever device the run used. The file is written whole or not at all."""
    exportable = hook_of(config, "exportable", "export")
    key = key or default_key(config)
    if key not in checkpoint.weights:
        raise ConfigError(f"--key: the run has no key {key!r}; {suggest(key, checkpoint.weights)}")
    if not importlib.util.find_spec("onnxscript"):
        raise ConfigError("export needs asyncrl's extra [export]")
    with recorded_spaces(config):
        module, examples, ragged = exportable(config, checkpoint, key)
    content = _as_onnx(module.eval(), examples, ragged)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _as_onnx(module: Any, examples: list[dict[str, Any]], ragged: list[str]) -> bytes:
    import torch

    one, other = examples
    inputs = [torch.from_numpy(array) for array in other.values()]
    shapes = [_free_axes(one[name].shape, other[name].shape, name in ragged) for name in other]
    result = module(inputs)
    if isinstance(result, dict):
        outputs = list(result)
    else:
        outputs = _OUTPUTS[: len(result) if isinstance(result, tuple) else 1]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists packages that are absent.
    # The warnings are about torch's own insides, and it prints the graph of a trace that fails.
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        try:
            # Traced here, since the ONNX exporter would fall back to a fixed number of rows.
            traced = _trace(module, inputs, shapes)
            program = torch.onnx.export(
                traced, input_names=list(other), output_names=outputs, dynamo=True, verbose=False
            )
        except Exception as error:
            cause = "\n".join(str(error.__cause__ or error).splitlines()[:12])
            raise ConfigError(
                f"torch cannot export this network for batches of any size: {cause}"
            ) from None
    assert program is not None
    model = program.model_proto
    _drop_notes(model)
    return model.SerializeToString()


def _drop_notes(message: Any) -> None:
    """torch notes each node's stack trace, with the paths of this machine."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _drop_notes(inner)


def _free_axes(one: tuple[int, ...], other: tuple[int, ...], is_ragged: bool) -> dict[int, Any]:
    """An axis on which the examples differ must be dynamic.

    In a ragged input, the others may be.
    """
    from torch.export import Dim

    if_alike = Dim.AUTO if is_ragged else Dim.STATIC
    pairs = enumerate(zip(one, other, strict=True))
    return {axis: if_alike if size == its else Dim.DYNAMIC for axis, (size, its) in pairs}


def _trace(module: Any, inputs: list[Any], shapes: list[dict[int, Any]]) -> Any:
    """Non-strict tracing runs any Python, but only strict tracing keeps `len(rows)` dynamic."""
    import torch

    try:
        return torch.export.export(module, (inputs,), dynamic_shapes=(shapes,), strict=False)
    except Exception:
        return torch.export.export(module, (inputs,), dynamic_shapes=(shapes,), strict=True)
