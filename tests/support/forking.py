"""Runs `hotslot` in a process of its own without waiting for torch to be imported.

Those imports take four seconds. A fork server makes them once, and each command is forked from it.
"""

import multiprocessing
import os
import subprocess
import sys

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["tests.support.preload"])


class ForkedCommand:
    """Has the methods of `subprocess.Popen` that the tests use.

    A variable that a library reads as it is imported has no effect here.
    """

    def __init__(self, arguments, stderr, cwd, env):
        self._process = _FORK_SERVER.Process(target=_run, args=(arguments, stderr.name, cwd, env))
        self._process.start()
        self.args, self.pid = arguments, self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run(arguments, log_path, folder, environment):
    from app.cli import main

    # As in a new interpreter. Otherwise the lock that tqdm makes would be reported as leaked.
    multiprocessing.set_start_method(None, force=True)
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = arguments
    main()
