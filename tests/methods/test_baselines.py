"""The baselines: a separate adapter per task, and joint training."""

import pytest
from tiny import make_task, trained

from minicl import Learner, MiniclError


def test_separate_needs_the_task_and_joint_takes_all(t5):
    with pytest.raises(MiniclError, match="must be told the task"):
        trained(t5, "separate").generate(["a"])
    learner, events = Learner(t5, "joint"), []
    learner.learn([make_task("pets"), make_task("farm")], events.append, epochs=1, batch_size=2)
    assert events[0] == {"event": "task_begin", "task": "joint", "steps": 13}
    with pytest.raises(MiniclError, match="learns once"):
        learner.learn(make_task("yard"))
