import subprocess
import sys

from tests.support.server import DEADLINE

# A signal that another thread takes leaves the loop asleep, as one just before its wait does.
CTRL_C_IN_ANOTHER_THREAD = """
import asyncio, signal, threading
from app.cli.interruptible import run_interruptibly

async def wait_for_ever():
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    try:
        await asyncio.Future()
    finally:
        print("cleaned up")

try:
    run_interruptibly(wait_for_ever())
except KeyboardInterrupt:
    print("interrupted")
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""


def test_ctrl_c_wakes_a_loop_that_has_nothing_else_to_wait_for():
    command = [sys.executable, "-c", CTRL_C_IN_ANOTHER_THREAD]
    shown = subprocess.check_output(command, text=True, timeout=DEADLINE)
    assert shown.splitlines() == ["cleaned up", "interrupted"]
