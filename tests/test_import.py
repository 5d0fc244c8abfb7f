import subprocess
import sys

import pytest

LAZY = """
import gc, weakref

class Node: ...

node = Node()
node.me, alive = node, weakref.ref(node)
{before}
frozen = gc.get_freeze_count()
import canter
canter.PPO
del node
gc.collect()
print(gc.isenabled(), alive() is not None, gc.get_freeze_count() <= frozen)
"""


def after_import(before):
    code = LAZY.format(before=before)
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.slow
def test_importing_leaves_the_programs_objects_collectable():
    assert after_import("") == ["True", "False", "True"]


@pytest.mark.slow
def test_importing_keeps_a_collector_that_is_off_and_frozen():
    assert after_import("gc.disable(); gc.freeze()") == ["False", "True", "True"]
