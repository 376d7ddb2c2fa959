import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from accel.distributed.gloo import starting_batch_threads


def in_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's scheduling policies")
@pytest.mark.parametrize(("own", "started"), [("SCHED_OTHER", "SCHED_BATCH"), ("SCHED_IDLE", "SCHED_IDLE")])
def test_only_threads_started_in_the_block_change_their_policy(own, started):
    def policies():
        os.sched_setscheduler(0, getattr(os, own), os.sched_param(0))
        with starting_batch_threads():
            inside = in_new_thread(lambda: os.sched_getscheduler(0))
        return inside, os.sched_getscheduler(0)

    assert in_new_thread(policies) == (getattr(os, started), getattr(os, own))
