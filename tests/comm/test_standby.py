"""The thread that answers for a rank which is busy elsewhere."""

import gc
import sys
import threading
from types import SimpleNamespace

from shardwise._comm import standby


def test_no_garbage_is_collected_while_it_reads_another_threads_stack():
    """On Python 3.11 that can crash the process."""
    reader, inside = object.__new__(standby.Standby), []
    reader._comm = SimpleNamespace(thread=SimpleNamespace(trainer=threading.current_thread()))

    def note(phase, info):
        inside.append(sys._getframe(1).f_code.co_name == "_read_stack")

    thresholds = gc.get_threshold()
    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        place = reader._place()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert place == standby.ELSEWHERE and gc.isenabled() and not any(inside)
