"""Raw results, saved as each one finishes, with the machine that gave them."""

import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
_PACKAGES = "canter jax numpy gymnasium mujoco stable-baselines3 torch sbx-rl"


def machine():
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    installed = {d.metadata["Name"].replace("_", "-"): d.version for d in metadata.distributions()}
    return {
        "cpu": model.group(1) if model else platform.processor(),
        "cores": os.cpu_count(),
        "system": platform.system(),
        "python": platform.python_version(),
        **{name: installed[name] for name in _PACKAGES.split() if name in installed},
    }


class Results:
    """A JSON file of cases. Running a case again replaces it, and leaves the others."""

    def __init__(self, path):
        self.path = Path(path)
        self.cases = json.loads(self.path.read_text()) if self.path.exists() else {}

    def begin(self, case):
        self.cases[case] = {"machine": machine(), "runs": []}

    def add(self, case, run):
        self.cases[case]["runs"].append(run)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.cases, indent=1) + "\n")
        print(case, json.dumps(run), flush=True)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
