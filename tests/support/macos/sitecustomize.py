"""Makes Python on Linux look like Python on macOS, when this folder is on PYTHONPATH.

It removes what only Linux has, and adds the calls that refold uses only on macOS. The kernel,
the disk and the other programs are still Linux's.
"""

import _socket
import ctypes
import errno
import fcntl
import os
import re
import resource
import select
import signal
import sys
import sysconfig
import time
import urllib.request  # Imported any later, it would need a module that only macOS has.

LINUX_ONLY = {
    os: "O_PATH|O_TMPFILE|O_NOATIME|pipe2|pidfd_open|memfd_create|eventfd|.*xattr|sched_.etaffinity"
    "|fdatasync|posix_fadvise|posix_fallocate|copy_file_range|splice|unshare|setns|[gs]etres[ug]id",
    fcntl: "F_[GS]ETLEASE|F_[GS]ETSIG|F_[GS]ETPIPE_SZ|F_NOTIFY|FICLONE.*",
    resource: "prlimit",
    select: "epoll",
    signal: "pidfd_send_signal|sigtimedwait|SIGRTM.*",
    time: "CLOCK_BOOTTIME",
    _socket: "AF_NETLINK|SOCK_NONBLOCK|SOCK_CLOEXEC|SO_PEERCRED|SO_BINDTODEVICE|TCP_KEEPIDLE"
    "|TCP_USER_TIMEOUT|MSG_CMSG_CLOEXEC",
}
LINUX_FUNCTIONS = "inotify.*|statx|prctl|syscall|setns|unshare|capget|capset|process_vm_.*"


def hide_proc(event, arguments):
    reads = event in ("open", "os.listdir", "os.scandir") and not isinstance(arguments[0], int)
    if reads and re.match(r"/(proc|sys)(/|$)", os.fsdecode(arguments[0] or ".")):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), arguments[0])
    if event == "ctypes.dlsym" and re.fullmatch(LINUX_FUNCTIONS, str(arguments[1])):
        raise AttributeError(arguments[1])


def fcntl_with_full_sync(descriptor, command, *arguments, real=fcntl.fcntl):
    if command != fcntl.F_FULLFSYNC:
        return real(descriptor, command, *arguments)
    with open(os.path.expanduser("~/full-syncs"), "a") as log:
        print(os.fstat(descriptor).st_ino, file=log)
    return 0


def fcopyfile(source, target, state, flags, calls=(os.listxattr, os.getxattr, os.setxattr)):
    names, get, put = calls
    for name in names(source) if flags & 4 else ():
        put(target, name, get(source, name))


def lstat_with_birth_time(path, *, dir_fd=None, real=os.lstat):
    return StatusWithBirthTime(real(path, dir_fd=dir_fd), path, dir_fd)


class StatusWithBirthTime:
    statx = ctypes.CDLL(None).statx

    def __init__(self, status, path, folder):
        self.status, self.path, self.folder = status, os.fsencode(path), folder

    def __getattr__(self, name):
        if name != "st_birthtime":
            return getattr(self.status, name)
        answer = ctypes.create_string_buffer(256)
        self.statx(self.folder or -100, self.path, 0x100, 0x800, answer)
        seconds, nanoseconds = memoryview(answer.raw[80:96]).cast("q")
        return seconds + nanoseconds / 1e9


sysconfig.get_config_vars()  # Their file is named after the real platform.
for module, names in {**LINUX_ONLY, urllib.request.socket: LINUX_ONLY[_socket]}.items():
    for name in list(filter(re.compile(names).fullmatch, vars(module))):
        delattr(module, name)
fcntl.F_FULLFSYNC, fcntl.fcntl, os.lstat = 51, fcntl_with_full_sync, lstat_with_birth_time
ctypes.CDLL.fcopyfile = staticmethod(fcopyfile)
sys.modules["shutil"]._copyxattr = lambda *arguments, **options: None  # It is imported already.
sys.platform = "darwin"
sys.executable = os.environ["SIMULATED_PYTHON"]
sys.addaudithook(hide_proc)
