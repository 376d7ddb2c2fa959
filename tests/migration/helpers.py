import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*words, env=(), check=True):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": _LOOPBACK, **dict(env)}
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, env=environment)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def accel_run(*words, **options):
    return python("-m", "accel", "run", *words, **options)


_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
