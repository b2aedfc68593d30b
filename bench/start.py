"""Times a server from the start of its process to its first answer: python -m bench.start -- COMMAND...

Point TRITON_CACHE_DIR (and any cache of the server's own) at an empty folder for a cold start, and run again for a
warm one.
"""

import argparse
import json
import subprocess
import sys
import time
import urllib.request

from bench.load import first_model


def _answers(url: str) -> bool:
    headers = {"Content-Type": "application/json"}
    try:
        body = json.dumps({"model": first_model(url, headers), "prompt": "Hello", "max_tokens": 1}).encode()
        with urllib.request.urlopen(urllib.request.Request(f"{url}/completions", body, headers), timeout=600) as reply:
            return bool(json.load(reply)["choices"])
    except OSError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--timeout", type=float, default=600, help="seconds (%(default)s)")
    args = parser.parse_args()
    if _answers(args.url):
        sys.exit(f"a server already answers at {args.url}")
    started = time.monotonic()
    with subprocess.Popen(args.command, stdout=sys.stderr) as server:
        try:
            while not _answers(args.url):
                if server.poll() is not None or time.monotonic() - started > args.timeout:
                    sys.exit("the server gave no answer")
                time.sleep(0.02)
            print(json.dumps({"workload": "start", "seconds": round(time.monotonic() - started, 1)}), flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
