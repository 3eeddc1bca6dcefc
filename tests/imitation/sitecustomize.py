"""Makes Linux look like the system that IMITATE names, in every Python that has this folder on its path."""

import builtins
import os
import sys
import types

SYSTEM = os.environ["IMITATE"]
_NOT_ON_MACOS = (
    "select.epoll select.EPOLLIN os.sched_getaffinity os.sched_setaffinity os.pipe2 os.eventfd os.memfd_create "
    "os.pidfd_open socket.TCP_QUICKACK socket.TCP_KEEPIDLE socket.TCP_USER_TIMEOUT"
)
_NOT_ON_WINDOWS = (
    "uvloop resource fcntl termios select.poll os.fork os.setsid os.killpg os.nice os.getloadavg "
    "socket.MSG_DONTWAIT signal.SIGHUP signal.SIGALRM signal.SIGPIPE signal.setitimer signal.pthread_sigmask"
)
LACKING = _NOT_ON_MACOS if SYSTEM == "darwin" else f"{_NOT_ON_MACOS} {_NOT_ON_WINDOWS}"

for lacking in LACKING.split():
    module, _, attribute = lacking.partition(".")
    if attribute:
        vars(__import__(module)).pop(attribute, None)
    else:
        sys.modules[module] = None
if hasattr(os, "process_cpu_count") and not hasattr(os, "sched_getaffinity"):
    os.process_cpu_count = os.cpu_count  # as os itself does there


class _Sys(types.ModuleType):
    platform = SYSTEM

    def __getattr__(self, name):
        return getattr(sys, name)


def _import(name, globals=None, *rest, real=builtins.__import__, **keywords):
    # Only replayer is told: other libraries would look for binaries that are not here.
    if name == "sys" and (globals or {}).get("__package__", "") and globals["__package__"].startswith("replayer"):
        return _Sys("sys")
    return real(name, globals, *rest, **keywords)


builtins.__import__ = _import
