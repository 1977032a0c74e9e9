import pytest

from tests.faults.run import FAULTS, run

pytestmark = pytest.mark.slow


def test_nothing_is_lost_doubled_or_changed_under_one_fault_of_each_kind():
    broken, done = run(seed=1, rows=1500, faults=len(FAULTS), pause=0.5)
    assert broken == []
    assert done["jobs"] > 0
    assert done["rows"] >= 1500


def test_the_checker_notices_a_store_that_lets_a_result_be_replaced():
    """The model is slow enough that many jobs are cancelled while it works on them."""
    broken, _ = run(2, 50, 6, kinds=["kill_celery"], broken="create-only", pause=1.5, row=0.04)
    assert any("has changed" in x or "is back" in x or "webhooks were" in x for x in broken), broken


def test_the_checker_notices_when_recovery_does_nothing():
    broken, _ = run(3, 400, 6, kinds=["flush_redis"], broken="recovery", pause=0.3, patience=1)
    assert any("is left open" in x for x in broken), broken
