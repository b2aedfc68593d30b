"""Builds the CPU image from the working tree and serves a model from it, with no Docker engine: `make image-test`."""

import ast
import gzip
import json
import os
import re
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRANGER = "54321:54321"
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
# Long enough to be open when SIGTERM comes, and short enough for a busy CPU to finish within --shutdown-timeout.
STORY = {"prompt": "Once upon a time", "max_tokens": 16, "ignore_eos": True}
PIP_SETTINGS = ("index-url", "find-links", "cert", "trusted-host", "proxy", "timeout", "default-timeout")
DOWNLOAD_VARIABLES = r"HF_HUB_(?!CACHE|OFFLINE).*|HF_ENDPOINT|HF_TOKEN|(?i:(https?|no)_proxy)"

# Like `docker run --read-only --tmpfs /tmp`. It runs in a mount namespace of its own, so the host sees no mount.
ENTER = """
root=$1 volume=$2 user=$3; shift 3
mount --bind "$root" "$root"
mount -o remount,bind,ro "$root"
mount -t proc proc "$root/proc"
mount -t tmpfs tmpfs "$root/tmp"
mount -t tmpfs -o size=64m tmpfs "$root/dev/shm"
mount --bind "$volume" "$root$HOME"
for name in null zero random urandom; do mount --bind /dev/$name "$root/dev/$name"; done
exec chroot --userspec="$user" "$root" "$@"
"""
COMPILE = """
include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
echo '#include <Python.h>' | gcc -x c -shared -fPIC -I"$include" -o "$HOME/launcher.so" -
"""
# The image cannot be written to, so this fails on any module whose bytecode is missing or stale.
BYTECODE = """
import compileall, monoserve, re, sys, sysconfig
folders = sysconfig.get_path("stdlib"), *monoserve.__path__
sys.exit(not all(compileall.compile_dir(folder, quiet=1, rx=re.compile("/tests?/")) for folder in folders))
"""


def output(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


def check(claim: str, holds: object, seen: object = "") -> None:
    if not holds:
        sys.exit(f"FAILED  {claim}: {seen}")
    print(f"ok      {claim}", flush=True)


def pip_mounts(work: Path) -> list[str]:
    """Lends the build the host's pip settings, and the files they name. Only empty mount points stay behind."""
    listed = re.findall(
        r"^(global|install|:env:)\.([\w-]+)=(.*)$", output(sys.executable, "-m", "pip", "config", "list"), re.M
    )
    listed.sort(key=lambda setting: setting[0] == ":env:")  # the environment wins
    settings = {name: ast.literal_eval(value).split() for _, name, value in listed if name in PIP_SETTINGS}
    config = work / "pip.conf"
    config.write_text("[global]\n" + "".join(f"{name} = {' '.join(words)}\n" for name, words in settings.items()))
    paths = {word.removeprefix("file://") for words in settings.values() for word in words}
    local = [path for path in paths if os.path.isabs(path) and os.path.exists(path)]
    return [f"--volume={config}:/etc/pip.conf:ro", *(f"--volume={path}:{path}:ro" for path in local)]


def release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]


def torch_arguments() -> list[str]:
    index, version = os.getenv("TORCH_INDEX", ""), os.getenv("TORCH_VERSION")
    if not version:
        extra = ["--extra-index-url", index] if index else []
        listed = output(sys.executable, "-m", "pip", "index", "versions", "torch", *extra)  # the newest comes first
        [bound] = re.findall(r'"torch>=[\d.]+,<([\d.]+)"', (REPOSITORY / "pyproject.toml").read_text())
        allowed = [each for each in re.findall(r"([\d.]+)\+cpu", listed) if release(each) < release(bound)]
        if not allowed:
            sys.exit("pip sees no CPU build of torch. Add TORCH_INDEX=URL, from PyTorch's installation page.")
        version = allowed[0]
    return ["--build-arg=VARIANT=cpu", f"--build-arg=TORCH_VERSION={version}", f"--build-arg=TORCH_INDEX={index}"]


def make_base(work: Path, buildah: list[str]) -> None:
    """Builds a stand-in for a slim Python image, which likewise has headers but no compiler and no bytecode."""
    tree, packages = work / "base", "ca-certificates,python3-venv,libpython3-dev"
    mirror = filter(None, [os.getenv("DEBIAN_MIRROR")])
    # In a namespace, so that an interrupted debootstrap leaves no mount in a folder that is about to be deleted.
    output("unshare", "--mount", "debootstrap", "--variant=minbase", f"--include={packages}", "bookworm", tree, *mirror)
    for litter in [*tree.glob("usr/lib/python3*/**/__pycache__"), tree / "var/cache/apt/archives"]:
        shutil.rmtree(litter)
    container = output(*buildah, "from", "scratch")
    output(*buildah, "add", container, tree, "/")
    output(*buildah, "config", "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    output(*buildah, "commit", "--rm", container, "localhost/base")
    shutil.rmtree(tree)


def build(work: Path) -> tuple[Path, dict[str, Any]]:
    """Returns a copy of the image's files, and its configuration."""
    buildah = ["buildah", "--storage-driver=vfs", f"--root={work}/storage", f"--runroot={work}/run"]
    arguments = [*torch_arguments(), *pip_mounts(work), "--build-arg=BASE=localhost/base"]
    print("Making a base with debootstrap", flush=True)
    make_base(work, buildah)
    print("Building the Dockerfile", flush=True)
    # The OCI format has no health check.
    output(*buildah, "build", "--isolation=chroot", "--format=docker", "--tag=monoserve", *arguments, REPOSITORY)
    root = Path(output(*buildah, "mount", output(*buildah, "from", "localhost/monoserve")))
    print(f"The image holds {output('du', '-sh', root).split()[0]}", flush=True)
    return root, json.loads(output(*buildah, "inspect", "--type=image", "localhost/monoserve"))["Docker"]["config"]


@dataclass
class Container:
    config: dict[str, Any]
    user: str
    environment: dict[str, str]
    port: int
    unshare: subprocess.Popen[bytes]
    pid: int  # of the container's PID 1, as the host sees it

    def execute(self, *command: str) -> subprocess.CompletedProcess[str]:
        uid, gid = self.user.split(":")
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--pid", "--root", "--wd", "-S", uid, "-G", gid]
        return subprocess.run([*enter, *command], env=self.environment, capture_output=True, text=True, timeout=120)

    def succeeds(self, claim: str, *command: str) -> None:
        result = self.execute(*command)
        check(claim, result.returncode == 0, result)

    def health(self) -> subprocess.CompletedProcess[str]:
        return self.execute(*self.config["Healthcheck"]["Test"][1:])

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + 900
        while (health := self.health()).returncode and self.unshare.poll() is None and time.monotonic() < deadline:
            time.sleep(1)
        check("the health check passes, on a port other than 8000", health.returncode == 0, health)

    def open(self, path: str, body: object = None, key: str = "") -> Any:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300)

    def call(self, path: str, body: object = None, key: str = "") -> Any:
        with self.open(path, body, key) as response:
            return json.load(response)

    def refuses(self, status: int, path: str, why: str) -> None:
        try:
            response = self.open(path, {})
        except urllib.error.HTTPError as error:
            response = error
        with response:
            check(f"{path} answers {status} {why}", response.status == status, response.status)

    def chat(self) -> str:
        return str(self.call("/v1/chat/completions", QUESTION)["choices"][0]["message"]["content"])

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


def entered_child(unshare: subprocess.Popen[bytes], root: Path) -> int:
    while unshare.poll() is None:
        child = subprocess.run(["pgrep", "--parent", str(unshare.pid)], capture_output=True, text=True).stdout.strip()
        with suppress(FileNotFoundError):
            if child and root.samefile(f"/proc/{child}/root"):
                return int(child)
        time.sleep(0.05)
    sys.exit("The container did not start. The image test must be allowed to make namespaces and to mount.")


@contextmanager
def run(root: Path, config: dict[str, Any], volume: Path, user: str, **variables: str) -> Iterator[Container]:
    environment = dict(entry.split("=", 1) for entry in config["Env"]) | variables
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["unshare", "--mount", "--pid", "--ipc", "--fork", "sh", "-ec", ENTER, "sh", str(root), str(volume), user]
    with subprocess.Popen([*command, *config["Entrypoint"], MODEL, "--port", str(port)], env=environment) as unshare:
        pid = entered_child(unshare, root)
        try:
            yield Container(config, user, environment, port, unshare, pid)
        finally:
            if unshare.poll() is None:
                os.kill(pid, signal.SIGKILL)


def check_image(server: Container) -> None:
    name = server.execute("cat", "/proc/1/comm").stdout
    check("the server is PID 1", name == "monoserve\n", name)
    server.succeeds("the user has a name", "python", "-c", "import getpass; getpass.getuser()")
    server.succeeds("gcc builds against Python.h", "sh", "-ec", COMPILE)
    server.succeeds("bytecode is compiled", "python", "-c", BYTECODE)


def check_sleep(server: Container, key: str, answer: str) -> None:
    server.call("/sleep?level=1", {}, key)
    state = server.call("/is_sleeping", key=key)
    check("it sleeps", state["is_sleeping"], state)
    check("it is healthy while asleep", (health := server.health()).returncode == 0, health)
    state = server.call("/wake_up", {}, key)
    check("it wakes", state["status"] == "awake", state)
    check("it gives the same answer", (again := server.chat()) == answer, again)


def check_profile(server: Container, key: str, volume: Path) -> None:
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(server.call, "/profile?steps=4", {}, key)
        while not pending.done():
            server.call("/v1/completions", STORY)
    profile = pending.result()
    check("a profile records 4 steps", profile["summary"]["steps"] == 4 and profile["summary"]["top_kernels"], profile)
    with server.open(profile["url"].removeprefix(server.url), key=key) as response:
        trace = response.read()
    check("its trace downloads", json.loads(gzip.decompress(trace))["traceEvents"])
    kept = volume / Path(profile["trace"]).relative_to(server.environment["HOME"])
    check("its trace is in the volume", kept.read_bytes() == trace, kept)


def check_stop(server: Container) -> None:
    with server.open("/v1/completions", STORY | {"stream": True}) as stream:
        stream.readline()
        os.kill(server.pid, signal.SIGTERM)
        rest = stream.read()
    check("an open stream finishes after SIGTERM", re.search(rb'"finish_reason": ?"length"', rest), rest)
    check("the exit status is 0", (status := server.unshare.wait(40)) == 0, status)


def test(work: Path, root: Path, config: dict[str, Any]) -> None:
    check("the image's user is not root", config["User"].split(":")[0] not in ("", "0", "root"), config["User"])
    (cache,) = config["Volumes"]
    volume, key = work / "volume", secrets.token_hex()
    output("cp", "-a", f"{root}{cache}", volume)  # as with Docker, a new volume has the owner and mode of the folder
    # These go into the container's copy, not the image.
    shutil.copyfile("/etc/resolv.conf", root / "etc/resolv.conf")
    shutil.copyfile("/etc/hosts", root / "etc/hosts")
    download = {name: value for name, value in os.environ.items() if re.fullmatch(DOWNLOAD_VARIABLES, name)}
    if certificates := ssl.get_default_verify_paths().cafile:
        shutil.copyfile(certificates, root / "etc/host-ca.pem")
        download["SSL_CERT_FILE"] = "/etc/host-ca.pem"

    print(f"\nAs {STRANGER}, with an admin key and an empty volume", flush=True)
    with run(root, config, volume, STRANGER, MONOSERVE_ADMIN_KEY=key, **download) as server:
        check("the health check fails during start-up", "not listening" in (health := server.health()).stderr, health)
        server.wait_until_healthy()
        check("HOME is the volume", server.environment["HOME"] == cache, server.environment["HOME"])
        check_image(server)
        answer = server.chat()
        check(f"it answers {answer!r}", "Paris" in answer)
        server.refuses(401, "/sleep", "without the key")
        check_sleep(server, key, answer)
        check_profile(server, key, volume)
        check_stop(server)

    print("\nAs the image's user, offline, with no admin key and the same volume at HOME=/mnt", flush=True)
    output("chown", "-R", config["User"], volume)
    with run(root, config, volume, config["User"], HOME="/mnt", HF_HUB_OFFLINE="1") as server:
        server.wait_until_healthy()
        check("it gives the same answer", (again := server.chat()) == answer, again)
        server.refuses(403, "/sleep", "when no key is set")
        check_stop(server)


def main() -> None:
    missing = [tool for tool in ("buildah", "debootstrap", "unshare", "nsenter", "pgrep") if not shutil.which(tool)]
    if missing or os.geteuid() != 0:
        sys.exit(f"The image test needs {', '.join(missing) or 'root'}; see docs/container.md.")
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="monoserve-image-") as folder:
        test(Path(folder), *build(Path(folder)))
    print(f"\nPassed in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
