"""Follows a Dockerfile and runs what it makes, with Linux's namespaces and overlays in place of a Docker engine.

Every FROM is the minimal Debian that the Makefile prepares. Layers are kept and reused, as Docker does.
"""

import hashlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

from tests.support.environments import CACHE

ROOT = CACHE.parent
BASE, LAYERS = CACHE / "image/base", CACHE / "image/layers"
PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
LOOPBACK_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sh22x', b'lo', 1))"
_USED = set()


@dataclass(frozen=True)
class Image:
    layers: tuple[Path, ...] = (BASE,)
    env: dict[str, str] = field(default_factory=lambda: {"PATH": PATH})
    user: str = "0:0"
    workdir: str = "/"
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()


def build(**arguments):
    assert os.geteuid() == 0 and BASE.is_dir(), "run `make test-real` as root"
    stages, image, name, declared = {}, Image(), None, {}
    lines = [line for line in (ROOT / "docker/Dockerfile").read_text().splitlines() if not line.startswith("#")]
    for line in filter(None, "\n".join(lines).replace("\\\n", "").splitlines()):
        match line.split(" ", 1):
            case "FROM", rest:
                stages[name] = image
                image, name, declared = Image(), rest.partition(" AS ")[2], {}
            case "ARG", rest:
                key, default = rest.split("=")
                declared[key] = arguments.pop(key, default)
            case "ENV", rest:
                pairs = shlex.split(Template(rest).substitute(image.env))
                image = replace(image, env=image.env | dict(pair.split("=", 1) for pair in pairs))
            case "RUN", rest:
                image = _layer(image, _execute, rest, declared)
            case "COPY", rest if rest.startswith("--from="):
                stage, source, target = rest.removeprefix("--from=").split()
                image = _layer(image, _copy_stage, stages[stage].layers, source, target)
            case "COPY", rest:
                image = _layer(image, _write, _context(*rest.split()))
            case "USER" | "WORKDIR" as word, rest:
                image = replace(image, **{word.lower(): rest})
            case "ENTRYPOINT" | "CMD" as word, rest:
                image = replace(image, **{word.lower(): tuple(json.loads(rest))})
            case _:
                raise NotImplementedError(line)
    assert not arguments, f"the Dockerfile has no ARG for {arguments}"
    return image


def drop_unused_layers():
    """Each set of libraries is a gigabyte, and a change to pyproject.toml makes another."""
    for layer in set(LAYERS.iterdir()) - _USED:
        shutil.rmtree(layer)


def _layer(image, step, *inputs):
    layer = LAYERS / hashlib.sha256(repr((image, step.__name__, inputs)).encode()).hexdigest()[:16]
    if not layer.exists():
        LAYERS.mkdir(exist_ok=True)
        with TemporaryDirectory(dir=LAYERS) as draft:
            (upper := Path(draft, "upper")).mkdir()
            step(image, upper, *inputs)
            upper.rename(layer)
    _USED.add(layer)
    return replace(image, layers=(*image.layers, layer))


def _ignored(path):
    ignored = False
    for pattern in (ROOT / ".dockerignore").read_text().splitlines():
        if any(fnmatch(str(part), pattern.removeprefix("!")) for part in (path, *path.parents[:-1])):
            ignored = not pattern.startswith("!")
    return ignored


def _context(*words):
    *sources, target = words
    files = {}
    for source in (ROOT / name for name in sources):
        start, found = (source, sorted(source.rglob("*"))) if source.is_dir() else (source.parent, [source])
        found = [path for path in found if path.is_file() and not _ignored(path.relative_to(ROOT))]
        assert found, f"{source} is not in the build's context"
        files |= {Path(target.lstrip("/"), path.relative_to(start)): path.read_bytes() for path in found}
    return files


def _write(_, upper, files):
    for path, content in files.items():
        (upper / path).parent.mkdir(parents=True, exist_ok=True)
        (upper / path).write_bytes(content)


def _copy_stage(_, upper, layers, source, target):
    (destination := upper / target.lstrip("/")).mkdir(parents=True)
    _enter(Image(layers), upper.parent / "reading", ["cp", "-a", f"{source}/.", "/mnt"], {"/mnt": destination})


def _execute(image, upper, script, arguments):
    # The host's way to its package index.
    files = {name: Path(name) for name in ("/etc/resolv.conf", "/etc/hosts", CERTIFICATES)}
    index = {name: os.environ[name] for name in ("PIP_INDEX_URL", "PIP_DEFAULT_TIMEOUT") if name in os.environ}
    env = image.env | arguments | index | {"HOME": "/root", "PIP_CERT": CERTIFICATES}
    _enter(replace(image, env=env), upper, ["sh", "-c", script], files, network=True, timeout_s=900)


def run(image, folder, script, mounts, env, hosts):
    """Run a bash script as the image's user, on a read-only root, with no network but a loopback of its own."""
    (folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()} {' '.join(hosts)}\n")
    image = replace(image, env={"HOME": image.workdir} | image.env | env)
    mounts = mounts | {"/etc/hosts": folder / "hosts"}
    return _enter(image, folder / "upper", ["bash", "-ec", script], mounts, read_only=True)


def _enter(image, upper, command, mounts, *, network=False, read_only=False, timeout_s=300):
    """Every mount and process ends with the command."""
    root, work = upper.with_name("root"), upper.with_name("work")
    for folder in upper, root, work:
        folder.mkdir(exist_ok=True)
    layers = f"lowerdir={':'.join(map(str, reversed(image.layers)))},upperdir={upper},workdir={work}"
    steps = [["mount", "-t", "overlay", "-o", layers, "overlay", root]]
    steps += [["mount", "-t", kind, kind, root / place] for kind, place in (("proc", "proc"), ("tmpfs", "dev/shm"))]
    steps += [["mount", "-t", "sysfs", "-o", "ro", "sysfs", root / "sys"]]
    devices = {f"/dev/{name}": Path("/dev", name) for name in ("null", "urandom")}
    for target, source in (devices | mounts).items():
        place = root / target.lstrip("/")
        steps += [["mkdir", "-p", place] if source.is_dir() else ["touch", place], ["mount", "--bind", source, place]]
    if read_only:
        steps += [["mount", "-o", "remount,bind,ro", root]]
    if not network:
        steps += [[sys.executable, "-c", LOOPBACK_UP]]
    user, group = image.user.split(":")
    inside = ["unshare", f"--root={root}", f"--wd={image.workdir}", f"--setuid={user}", f"--setgid={group}"]
    steps += [["exec", *inside, "env", "-i", *(f"{key}={value}" for key, value in image.env.items()), *command]]
    script = "\n".join(shlex.join(map(str, step)) for step in steps)
    outside = ["unshare", "--mount", "--pid", "--fork", "--kill-child", *["--net"] * (not network)]
    done = subprocess.run([*outside, "sh", "-ec", script], capture_output=True, text=True, timeout=timeout_s)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
