"""Turns a policy into a profile for macOS's sandbox-exec. Never tried on a real Mac.

Of the rules that match, the last one counts. Paths go in as parameters, so that none can be
read as a rule.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from refold.sandbox.exec.policy import CommandSpec, LaunchSpec, Policy, pinned, trusted_program

# No service here starts a program or hands out a password on a command's behalf.
BASE = """\
(version 1)
(deny default)
(allow process-exec process-fork)
(allow signal process-info* (target same-sandbox))
(allow iokit-get-properties)
(allow sysctl-read user-preference-read ipc-posix-sem ipc-posix-shm pseudo-tty)
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow mach-lookup
  (global-name "com.apple.bsd.dirhelper")
  (global-name "com.apple.logd")
  (global-name "com.apple.PowerManagement.control")
  (global-name "com.apple.system.notification_center")
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.opendirectoryd.membership"))
(allow system-socket (socket-domain AF_UNIX))
(allow file-read*)
(deny file-read* (regex #"^/dev/(ttys|r?disk)[0-9]"))
(allow file-read* file-write* file-ioctl
  (regex #"^/dev/(null|zero|tty|ptmx|dtracehelper|fd/[0-9]+)$")
  (require-all (regex #"^/dev/ttys[0-9]") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (regex #"^/dev/ttys[0-9]"))"""
CERTIFICATES = '(allow mach-lookup (global-name "com.apple.trustd.agent"))'
NETWORK = """\
(allow network-bind network-inbound (local ip "*:*"))
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow system-socket (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))
(allow mach-lookup
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration"))"""
WRITABLE = "(allow file-read* file-write* (subpath {0}))"
READ_ONLY = "(allow file-read* (subpath {0}))\n(deny file-write* (subpath {0}))"
HIDDEN = "(deny file-read* file-write* (subpath {0}))"
OWN_SOCKETS = (
    "(allow network-bind network-inbound (local unix-socket (subpath {0})))\n"
    "(allow network-outbound (remote unix-socket (subpath {0})))"
)
# Without a template, macOS's mktemp ignores $TMPDIR and uses a folder that commands cannot write.
MKTEMP = """\
#!/bin/sh
prefix=tmp flags=
while getopts :dqut: option; do
  case $option in
    t) prefix=$OPTARG ;;
    [dqu]) flags="$flags -$option" ;;
    *) exec /usr/bin/mktemp "$@" ;;
  esac
done
[ $OPTIND -gt $# ] || exec /usr/bin/mktemp "$@"
exec /usr/bin/mktemp $flags "$TMPDIR/$prefix.XXXXXXXXXX"
"""


class Seatbelt(LaunchSpec, frozen=True, kw_only=True):
    prefix: tuple[str, ...]

    def confine(self, command: CommandSpec) -> tuple[CommandSpec, None]:
        arguments = [*map(os.fsencode, self.prefix), *command.arguments]
        return replace(command, arguments=arguments), None


def launch(policy: Policy, environment: Mapping[str, str]) -> LaunchSpec:
    program = trusted_program("sandbox-exec", policy.work_folders, environment)
    rules, parameters = [BASE], []
    for index, (rule, path) in enumerate(_path_rules(policy)):
        rules.append(rule.format(f'(param "P{index}")'))
        parameters += ["-D", f"P{index}={path}"]
    # A Mac has one loopback, and a rule cannot tell the sandbox's servers from the host's.
    if policy.network:
        rules += [NETWORK, CERTIFICATES]
    elif policy.proxy_port:
        rules += [f'(allow network-outbound (remote tcp "localhost:{policy.proxy_port}"))']
        rules += [CERTIFICATES]
    prefix = (program, "-p", "\n".join(rules), *parameters, "--")
    return Seatbelt(
        temp=policy.temp, network=policy.network, prefix=prefix, programs=(("mktemp", MKTEMP),)
    )


def _path_rules(policy: Policy) -> Iterator[tuple[str, Path]]:
    rules = dict.fromkeys((policy.workspace, *policy.shown), READ_ONLY)
    rules |= dict.fromkeys((policy.temp, *policy.writable, *policy.caches), WRITABLE)
    rules |= dict.fromkeys(policy.read_only, READ_ONLY)
    rules |= dict.fromkeys(policy.hidden, HIDDEN)
    rules |= {file: HIDDEN for file, _ in policy.file_overrides}  # It cannot show a stand-in.
    for path in sorted(rules):  # A folder comes before what is in it.
        yield rules[path], path
    # Rules match by name, so renaming a parent folder would get around them.
    for folder in sorted(pinned(policy)):
        yield "(deny file-write-unlink (literal {0}))", folder
    reached = (policy.temp, policy.workspace, *policy.shown, *policy.caches)
    for folder in sorted({folder for path in reached for folder in path.parents}):
        yield "(allow file-read-metadata (literal {0}))", folder
    yield OWN_SOCKETS, policy.temp
