"""False redactions by shape, and their cost, on text that holds no secret.

python benchmarks/redaction.py [--show]
"""

import base64
import hashlib
import json
import random
import sys
import sysconfig
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from agent.common import secret_shapes

RANDOM = random.Random(0)
MB = 1_000_000
SMILES = "C c N O ( ) = # 1 2 [C@@H] [C@H] [nH] [O-] [N+] / \\ Cl Br : .".split()
# Repeated, each of these makes a pattern start again and again.
WORST = ["://a:", "://a:b@", "-eyJ", "1meyJ", "-sk-", "-AKIA", "a", "y\n", "ccessKey"]
WORST += ["-----BEGIN " + "PRIVATE KEY-----" + "a" * 31 + " " + "b" * 31]


def files(folder: str, pattern: str, *, without: str = "\0") -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path(folder)).rglob(pattern)):
        if path.is_file() and without not in path.parts:
            yield path.read_text(errors="replace")


def hashes() -> Iterator[str]:
    for _ in range(100):
        lines = []
        for data in (RANDOM.randbytes(16) for _ in range(1000)):
            sha256, sha512 = hashlib.sha256(data).digest(), hashlib.sha512(data).digest()
            lines += [
                f"{hashlib.sha1(data).hexdigest()} {uuid.UUID(bytes=data)} {data.hex()}",
                f"--hash=sha256:{sha256.hex()} sha256={base64.urlsafe_b64encode(sha256).decode()}",
                f'"integrity": "sha512-{base64.b64encode(sha512).decode()}"',
            ]
        yield "\n".join(lines)


def sequences(alphabet: Iterable[str], length: int) -> Iterator[str]:
    letters = list(alphabet)
    for _ in range(10):
        lines = ("".join(RANDOM.choices(letters, k=length)) for _ in range(MB // length))
        yield ">sample\n" + "\n".join(lines)


def notebooks() -> Iterator[str]:
    for _ in range(50):
        yield json.dumps({"image/png": base64.b64encode(RANDOM.randbytes(MB)).decode()})


def measure(name: str, texts: Iterable[str]) -> None:
    size = count = changed = found = 0
    seconds = 0.0
    for text in texts:
        began = time.process_time()
        spans = secret_shapes.find(text)
        seconds += time.process_time() - began
        size, count = size + len(text), count + 1
        changed, found = changed + bool(spans), found + len(spans)
        for start, end, kind in spans if "--show" in sys.argv else ():
            print(f"    {kind}: {text[max(start - 30, 0) : min(end + 10, start + 60)]!r}")
    speed = size / MB / seconds
    print(f"{name}: {size / MB:.0f} MB, {found} in {changed} of {count} texts, {speed:.0f} MB/s")


def main() -> None:
    measure("The standard library", files("stdlib", "*.py", without="site-packages"))
    measure("Installed packages", files("purelib", "*.py"))
    measure("Their RECORD files", files("purelib", "RECORD"))
    measure("Hashes, git ids, UUIDs and lock files", hashes())
    measure("DNA", sequences("ACGT", 60))
    measure("Proteins", sequences("ACDEFGHIKLMNPQRSTVWY", 60))
    measure("Peptides of 20", sequences("ACDEFGHIKLMNPQRSTVWY", 20))
    measure("Strings of SMILES symbols", sequences(SMILES, 30))
    measure("Base64 in notebooks", notebooks())
    for unit in WORST:
        times = []
        for size in (MB // 10, MB):
            began = time.process_time()
            secret_shapes.Stream().add(unit * (size // len(unit)))
            times.append(f"{time.process_time() - began:.3f} s")
        print(f"{unit[:12]!r} repeated to 0.1 MB and 1 MB: {', '.join(times)}")


if __name__ == "__main__":
    main()
