"""`canter export`."""

import argparse

from canter.api.export import export_onnx, onnx_path
from canter.cli.saved import saved_model
from canter.cli.values import parse_value
from canter.run.folder import check_path


def run(arguments: argparse.Namespace) -> None:
    path = onnx_path(check_path("--out", arguments.out))
    agent, partner = (x and parse_value(x) for x in (arguments.agent, arguments.partner))
    export_onnx(saved_model(arguments), path, agent, partner)
    print(f"Wrote {path}.")
