"""Hosts made of Linux namespaces. A bridge joins them to each other, and nothing leads out."""

import itertools
import os
import shlex
import subprocess
import time
from pathlib import Path

import psutil

from tests.strategies.runner import ROOT

LIMIT = 500
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(("node1", "node2", "node3"), 1)}
_numbers = itertools.count()


def shell(command):
    subprocess.run(["bash", "-ec", command], check=True)


class Network:
    def __init__(self, folder):
        self.folder, self.hosts, self.processes = folder, [], []
        self.bridge = f"bridge{next(_numbers)}"
        shell(f"ip link add {self.bridge} up type bridge")

    def host(self, name, **options):
        self.hosts.append(Host(self, name, **options))
        return self.hosts[-1]

    def until(self, condition, while_running=()):
        """Waits for an event. The limit is for a failing test: an idle machine needs seconds."""
        deadline = time.monotonic() + LIMIT
        while True:
            ended = [process.args for process in while_running if process.poll() is not None]
            if result := condition():
                return result
            assert not ended, f"{ended} ended too early"
            assert time.monotonic() < deadline, "it did not happen"
            time.sleep(0.3)

    def close(self):
        for host in self.hosts:
            host.switch_off()
        for process in self.processes:
            process.wait()
            print(f"--- {process.args[7:]}: {process.returncode}\n{process.output[-8000:]}")
        shell(f"ip link delete {self.bridge}")


class Process(subprocess.Popen):
    def __init__(self, arguments, log, variables):
        self.log = log
        with log.open("w") as file:
            super().__init__(arguments, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=variables)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def succeed(self):
        assert self.wait(LIMIT) == 0, self.output
        return self.output


class Host:
    """Has its own name, network, mounts and processes. Files are shared, unless something is mounted over them."""

    def __init__(self, network, name, connected=True, own_address=None):
        self.network, self.name, self.cable = network, name, f"cable{next(_numbers)}"
        spaces = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self.holder = subprocess.Popen(
            ["unshare", *spaces, "bash", "-c", "echo; sleep infinity; exit"], stdout=subprocess.PIPE
        )
        with self.holder.stdout:
            self.holder.stdout.readline()
        (self.init,) = psutil.Process(self.holder.pid).children()
        names = {"localhost": "127.0.0.1", **ADDRESSES, name: own_address or ADDRESSES.get(name, "127.0.0.1")}
        files = {"hosts": "".join(f"{address} {host}\n" for host, address in names.items())}
        files["nsswitch.conf"] = "passwd: files\ngroup: files\nhosts: files\n"
        steps = [f"echo {name} > /proc/sys/kernel/hostname", "ip link set lo up"]
        for file, text in files.items():
            (path := network.folder / f"{self.cable}.{file}").write_text(text)
            steps.append(f"mount --bind {shlex.quote(str(path))} /etc/{file}")
        if connected:
            shell(f"ip link add {self.cable} up master {network.bridge} type veth peer eth0 netns {self.init.pid}")
            steps += [f"ip address add {ADDRESSES[name]}/24 dev eth0", "ip link set eth0 up"]
        self.run("bash", "-ec", "\n".join(steps))

    def _inside(self, command):
        return ["nsenter", "--all", "--target", str(self.init.pid), "env", "-C", str(Path.cwd()), *map(str, command)]

    def _variables(self, variables):
        return os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in variables.items()}

    def start(self, *command, **variables):
        log = self.network.folder / f"{self.name}-{next(_numbers)}.log"
        self.network.processes.append(Process(self._inside(command), log, self._variables(variables)))
        return self.network.processes[-1]

    def run(self, *command, **variables):
        result = subprocess.run(self._inside(command), env=self._variables(variables), capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        return result.stdout.strip()

    def cut_link(self):
        shell(f"ip link set {self.cable} nomaster")

    def mend_link(self):
        shell(f"ip link set {self.cable} master {self.network.bridge}")

    def switch_off(self):
        if self.holder.poll() is None:
            self.init.kill()  # The kernel then ends every process of its namespace.
            self.holder.wait()
