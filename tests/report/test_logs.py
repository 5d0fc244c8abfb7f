import csv
import struct
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

from canter.report.logger import CsvWriter
from tests.environments import Counter
from tests.models import small


def test_csv_gains_columns_and_keeps_text_as_text():
    for row in {"a": 1}, {"b,c": 'two\n"lines"', "a": 2}, {"a": 3}:
        writer = CsvWriter(Path("log.csv"))
        writer.write(row, 0)
        writer.close()
    with open("log.csv", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["a", "b,c"], ["1", ""], ["2", 'two\n"lines"'], ["3", ""]]


def scalars(folder, tag):
    for path in sorted(Path(folder).iterdir()):
        data = path.read_bytes()
        while data:  # each record: its length, a checksum, the event, a checksum
            (size,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            yield from ((event.step, v.simple_value) for v in event.summary.value if v.tag == tag)


def test_tensorboard_has_a_folder_for_each_run_on_the_step_clock():
    model = small(Counter, tensorboard_log="tb").learn(32).learn(16)
    model.learn(16, reset_num_timesteps=False)
    for run in "tb/PPO_1", "tb/PPO_2":
        assert sorted(scalars(run, "rollout/ep_rew_mean")) == [(16, 6), (32, 6)]


@pytest.mark.parametrize(("interval", "rows"), [(1, 5), (2, 3), (None, 0)])
def test_rows_come_at_the_interval_and_at_the_end(capsys, interval, rows):
    small(verbose=1).learn(80, log_interval=interval)
    assert capsys.readouterr().out.count("time/total_timesteps") == rows


def test_success_rate_is_logged_where_the_environment_gives_it():
    env = Counter(4)
    env.info = lambda: {"is_success": env.episode == 1}
    assert small(env).learn(16)._episodes.summary()["rollout/success_rate"] == 0.25
