"""Two machines, which are network namespaces joined by one cable, serve one model."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.checkpoints import random_tokens
from tests.connectors.test_exposure import NAMESPACE
from tests.lora.adapters import assert_greedy
from tests.pair.router import ask

CABLE = "ip link set lo up; ip link add near type veth peer name far"
# Runs in machine 0's namespace. It prints a line of JSON for each thing that it finds.
PROGRAM = """
import json, socket, subprocess, sys, time, urllib.request
import psutil

def run(line):
    subprocess.run(line, shell=True, check=True)

def show(value):
    print(json.dumps(value), flush=True)

pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read _"], **pipes)
holder.stdout.readline()
inside = f"nsenter --net=/proc/{holder.pid}/ns/net"
run(f"ip link set far netns {holder.pid}; ip addr add 10.1.0.1/24 dev near; ip link set near up")
run(f"{inside} sh -ec 'ip link set lo up; ip addr add 10.1.0.2/24 dev far; ip link set far up'")
serve = [sys.executable, "-m", "monoserve", "serve", sys.argv[1], *sys.argv[3:]]
serve += "--device cpu --num-gpu-blocks-override 32 --nnodes 2 --master-addr 10.1.0.1 --stall-timeout 3".split()
first = subprocess.Popen(serve, stdout=subprocess.PIPE, text=True)
other = [*inside.split(), *serve, "--node-rank", "1", "--headless"]
second = None
try:
    refused = subprocess.run([*other, "-tp", "4"], capture_output=True, text=True)
    show([refused.returncode, refused.stderr.splitlines()[-1]])
    with socket.create_connection(("10.1.0.1", 29501)) as stranger:
        stranger.sendall(b"GET /health HTTP/1.1\\r\\n\\r\\n")
    second = subprocess.Popen(other)
    assert any(line.startswith("URL") for line in first.stdout)
    show(json.load(urllib.request.urlopen("http://127.0.0.1:8000/v1/completions", sys.argv[2].encode())))
    ranks = psutil.Process(second.pid).children()
    first.terminate()
    show([first.wait(60), second.wait(60), len(ranks), [each.pid for each in ranks if each.is_running()]])
finally:
    for process in filter(None, (first, second, holder)):
        process.kill()
"""


def test_two_machines_serve_one_model(models):
    shell = [*NAMESPACE, "sh", "-ec"]
    if not shutil.which("nsenter") or subprocess.run([*shell, CABLE], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    (folder, reference), prompt = models("dense", 1), random_tokens(150)
    given = [folder, json.dumps(ask(prompt)), "-tp", "2", "-pp", "2", "-dcp", "2"]
    command = [*shell, CABLE + '; exec "$@"', "sh", sys.executable, "-c", PROGRAM, *given]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200).stdout
    refusal, reply, ending = map(json.loads, output.splitlines())
    assert refusal[0] == 1 and refusal[1].endswith("--tensor-parallel-size is 4 on machine 1, and 2 on machine 0")
    assert_greedy(reference, prompt, reply["choices"][0]["token_ids"])
    assert ending == [0, 0, 2, []]
