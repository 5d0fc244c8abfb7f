"""The docs' tables that come from code or saved results. Run it to rewrite them, and curves.png."""

import re
from pathlib import Path

from benchmarks import curves, entropy, scaling, scores, soak, solving, speed, workers
from benchmarks.records import RESULTS, Results, table
from canter.algos.a2c import A2CConfig
from canter.algos.apex import ApeXConfig, R2D2Config
from canter.algos.appo import APPOConfig
from canter.algos.awac import AWACConfig
from canter.algos.bc import BCConfig
from canter.algos.dqn import DQNConfig
from canter.algos.es import ESConfig
from canter.algos.impala import IMPALAConfig
from canter.algos.offpac import OffPACConfig
from canter.algos.partner_ppo import PartnerPPOConfig
from canter.algos.ppo import PPOConfig
from canter.algos.replay_config import BufferOptions
from canter.algos.sac import SACConfig
from canter.algos.td3 import DDPGConfig, TD3Config
from canter.algos.world_model import WorldModelConfig
from canter.api.settings import RunSettings
from canter.nets import options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def settings(beside=None, **classes):
    """With `beside`, only the settings in which a class differs from that one."""
    columns = [cls.fields() for cls in classes.values()]
    merged = {name: field for fields in columns for name, field in fields.items()}
    rows = [
        [
            f"`{name}`{' †' * field.metadata['fixed']}",
            *(f"`{fields[name].default!r}`" if name in fields else "" for fields in columns),
            field.metadata["help"],
        ]
        for name, field in merged.items()
        if name != "policy" and any(differs(fields.get(name), beside) for fields in columns)
    ]
    return table(["setting", *classes, "meaning"], rows)


def differs(field, other):
    theirs = other and field and other.fields().get(field.name)
    return bool(field) and (not theirs or theirs.default != field.default)


def measured(report, file, shown=lambda name: True):
    cases, machines = Results(RESULTS / file).cases, {}
    for name in filter(shown, cases):
        machines.setdefault(tuple(cases[name]["machine"].items()), []).append(name)
    usual, *others = sorted(machines, key=lambda machine: -len(machines[machine]))

    def listed(parts):
        return ", ".join(f"{key} {value}" for key, value in parts)

    lines = [f"Measured with: {listed(usual)}."]
    for other in others:
        lines.append(
            f"For {', '.join(machines[other])}: {listed(x for x in other if x not in usual)}."
        )
    return "\n\n".join([report(cases), "\n".join(lines)])


def headline():
    names = {
        "ppo-cartpole": "PPO, CartPole",
        "ppo-halfcheetah": "PPO, HalfCheetah",
        "a2c-cartpole": "A2C, CartPole",
        "dqn-cartpole": "DQN, CartPole",
        "sac-pendulum": "SAC, Pendulum",
        "dqn-pong": "DQN, Pong",
    }
    cases = Results(RESULTS / "speed.json").cases
    speeds = [
        [
            speed.middle(speed.fastest(cases[name]["runs"], key), "speed")
            for key in ("canter", "sb3")
        ]
        for name in names
    ]
    return table(list(names.values()), [[f"{ours / theirs:.1f}x" for ours, theirs in speeds]])


EVOLVED = {"es-cartpole", "car-racing"}
TABLES = {
    "headline": headline,
    "run": lambda: settings(default=RunSettings),
    "on-policy": lambda: settings(PPO=PPOConfig, A2C=A2CConfig),
    "off-policy": lambda: settings(DQN=DQNConfig, SAC=SACConfig, TD3=TD3Config, DDPG=DDPGConfig),
    "vtrace": lambda: settings(IMPALA=IMPALAConfig, APPO=APPOConfig),
    "partners": lambda: settings(PPOConfig, default=PartnerPPOConfig),
    "apex": lambda: settings(DQNConfig, ApeX=ApeXConfig, R2D2=R2D2Config),
    "awac": lambda: settings(SACConfig, AWAC=AWACConfig, OffPAC=OffPACConfig),
    "driven": lambda: settings(BC=BCConfig, ES=ESConfig, WorldModel=WorldModelConfig),
    "scaling": lambda: measured(scaling.report, "scaling.json", lambda x: x not in EVOLVED),
    "evolved": lambda: measured(scaling.report_evolved, "scaling.json", EVOLVED.__contains__),
    "solving": lambda: measured(solving.report, "solving.json"),
    "loads": lambda: measured(scaling.report_loads, "scaling.json", lambda x: x not in EVOLVED),
    "buffer": lambda: settings(default=BufferOptions),
    "policy": lambda: settings(
        **{"PPO, A2C": options.ActorCriticOptions},
        DQN=options.QOptions,
        SAC=options.SoftOptions,
        TD3=options.CriticOptions,
        DDPG=options.OneCriticOptions,
    ),
    "entropy": lambda: measured(entropy.report, "entropy.json"),
    "workers": lambda: measured(workers.report, "workers.json"),
    "soak": lambda: measured(soak.report, "soak.json"),
    "speed": lambda: measured(speed.report, "speed.json"),
    "scores": lambda: measured(scores.report, "scores.json"),
}


def with_fresh_tables(text):
    pattern = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.S)
    return pattern.sub(lambda found: f"{found[1]}{TABLES[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    saved = Results(RESULTS / "scores.json").cases
    del saved["new-partner"]  # its curve is that of the training before it, in partner-ppo
    curves.draw(
        {name: saved[name] for name in scores.CASES if name in saved}, ROOT / "docs/curves.png"
    )
    for page in PAGES:
        page.write_text(with_fresh_tables(page.read_text("utf-8")), "utf-8")
