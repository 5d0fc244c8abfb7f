"""Writing a model's deterministic policy to an ONNX file."""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.core.errors import MissingPackageError, UsageError
from canter.core.files import replacing
from canter.run.folder import check_path

if TYPE_CHECKING:
    from canter.api.model import Model


def onnx_path(path: Any) -> Path:
    """Where `export_onnx(path)` writes. A dot in the name is not taken for a suffix."""
    text = check_path("path", path).rstrip("/" + os.sep)
    return Path(text if text.lower().endswith(".onnx") else f"{text}.onnx")


def export_onnx(model: "Model", path: Any, agent: Any = None, partner: Any = None) -> None:
    """Write `path`.onnx, which gives what `predict(deterministic=True)` does for any batch."""
    file_path, seat = onnx_path(path), model._seat(agent, partner)
    if getattr(model, "plan_horizon", None) or hasattr(model, "latent_size"):
        raise UsageError("A policy that plans, or has a world model, cannot be exported to ONNX.")
    if importlib.util.find_spec("onnx") is None:
        raise MissingPackageError('Exporting needs the onnx package: pip install "canter[onnx]"')
    from canter.api.onnx_policy import to_onnx

    contents = to_onnx(model, seat).SerializeToString()
    with replacing(file_path) as file:
        file.write(contents)
