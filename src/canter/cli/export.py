"""`canter export`."""

import argparse

from canter.api.algorithms import load
from canter.api.export import export_onnx, onnx_path
from canter.run.folder import check_path


def run(arguments: argparse.Namespace) -> None:
    path = onnx_path(check_path("--out", arguments.out))
    export_onnx(load(arguments.model), path)
    print(f"Wrote {path}.")
