"""Starts a pool in an empty folder, and passes the arguments to `zmqloader run --pools`.

The pool must be in the same network namespace as the trainer. Its last status goes to status.json.
"""

import re
import subprocess
import sys
import tempfile

ZMQLOADER = [sys.executable, "-m", "zmqloader"]
SERVE = [*ZMQLOADER, "serve", "--bind=127.0.0.1:0", "--workers=2"]

with (
    tempfile.TemporaryDirectory() as folder,
    subprocess.Popen(SERVE, cwd=folder, stdout=subprocess.PIPE, text=True) as pool,
    open("status.json", "w") as status,
):
    try:
        address = re.search(r"tcp://\S+", pool.stdout.readline())[0]
        subprocess.run([*ZMQLOADER, "run", "--pools", address, *sys.argv[1:]], check=True)
        subprocess.run([*ZMQLOADER, "status", "--json", address], stdout=status, check=True)
    finally:
        pool.terminate()
