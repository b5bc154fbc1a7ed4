"""Turns the Slurm cluster into the three machines of the administrator's guide, each with joulebook installed.

Each gets an /etc, /opt, /var/lib and /usr/local/bin of its own, in the cluster's mount namespaces alone.
"""

import re
import shlex
import stat
import sys
from pathlib import Path

from tests.support.needs import PROJECT

MACHINES = {"head": None, "node": "n1", "login": "n2"}
_PATH = "/usr/local/bin:/opt/joulebook/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_PREPARE = """
own=/run/guide/$1; mkdir -p $own/{root,upper,work,etc}
mount --bind / $own/root
mount -t overlay -o lowerdir=/run/lab/overlay:$own/root/etc,upperdir=$own/upper,workdir=$own/work overlay $own/etc
mount --bind /run/lab/etc $own/etc/slurm
mount --rbind $own/etc /etc
echo '127.0.1.1 head' >>/etc/hosts
rm -rf /etc/joulebook; mkdir -p /etc/joulebook /etc/systemd/system
"""

# It starts a unit's command as the unit's user, with its state folder, and with none of its sandbox.
_SYSTEMCTL = r"""#!/bin/bash -e
name=${!#}; at=/run/guide/$name
value() { sed -n "s/^$1=//p" /etc/systemd/system/$name.service; }
if [[ $1 == restart ]]; then
    kill "$(<$at.pid)"
    while kill -0 "$(<$at.pid)" 2>/dev/null; do sleep 0.1; done
elif [[ -e $at.pid ]]; then
    exit
fi
user=$(value User); user=${user:-root}
export $(value Environment) STATE_DIRECTORY=/var/lib/$(value StateDirectory) HOME=$(getent passwd $user | cut -d: -f6)
install -d -o $user -g $user -m "$(value StateDirectoryMode)" $STATE_DIRECTORY
umask "$(value UMask)"; cd /
setsid setpriv --reuid $user --regid $user --init-groups sh -c "exec $(value ExecStart)" </dev/null &>>$at.log &
echo $! >$at.pid
"""

# It keeps the command and its input, for `follow` to run on that node.
_SSH = '#!/bin/sh\necho "$2" >/run/guide/ssh-$1.sh; cat >/run/guide/ssh-$1.in\n'


class GuideSite:
    def __init__(self, lab):
        self.lab = lab
        for machine in MACHINES:
            self.shell(machine, "root", f"set -- {machine}\n{_PREPARE}{_installation()}")
            self.shell(machine, "root", "install /dev/stdin /usr/local/bin/systemctl", _SYSTEMCTL)
        self.shell("head", "root", "install /dev/stdin /usr/local/bin/ssh", _SSH)

    def shell(self, machine, user, script, given="", tries=1):
        """Runs a script as it would be typed there, and returns all that it printed."""
        home = "/run/lab" if user == "root" else f"~{user}"
        clean = ["env", "-i", f"PATH={_PATH}", "LANG=C.UTF-8", "PYTHONDONTWRITEBYTECODE=1"]
        words = ["setpriv", "--reuid", user, "--regid", user, "--init-groups", *clean, "bash", "-eo", "pipefail", "-c"]
        script = f'export HOME={home}; cd "$HOME"; umask 022; exec 2>&1\n{script}'
        for _ in range(tries):
            done = self.lab.run([*words, script], node=MACHINES[machine], input=given, check=False, timeout=300)
            if done.returncode == 0:
                return done.stdout
        raise AssertionError(f"{script}\n{done.stdout}{done.stderr}")

    def follow(self, block):
        """Does what a block of the guide says, where its first line says."""
        if to_file := re.match(r"# (\w+): (\S+)\n", block.text):
            return self.shell(to_file[1], "root", f"cat >>{to_file[2]}", block.text)
        machine, user, in_clone = re.match(r"# (\w+), as (\w+)(, in a clone)?\n", block.text).groups()
        script = f"cd {_quoted(PROJECT)}\n" * bool(in_clone) + block.text
        # doctor gives each sensor and manager a few seconds, which a busy machine can miss.
        said = self.shell(machine, user, script, tries=4 if "joulebook doctor" in script else 1)
        if " ssh " in script:
            self.shell("node", "root", "sh /run/guide/ssh-{0}.sh </run/guide/ssh-{0}.in".format(MACHINES["node"]))
        return said

    def copy(self, machine, *files):
        """From head."""
        names = " ".join(files)
        self.shell("head", "root", f"tar -cf /run/guide/copy.tar -C / {names}")
        self.shell(machine, "root", "tar -xf /run/guide/copy.tar -C /")


def _installation():
    """The tests' own Python stands in for a new one. The folders above it may be closed to users, as /root is."""
    needed = sorted({Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), PROJECT})
    closed = {above for path in needed for above in path.parents if not above.stat().st_mode & stat.S_IXOTH}
    covered = [*sorted(closed), Path("/opt"), Path("/var/lib"), Path("/usr/local/bin")]
    hidden = [(at, shlex.quote(str(path))) for at, path in enumerate(needed) if set(path.parents) & set(covered)]
    lines = [f"mkdir $own/{at}; mount --bind {path} $own/{at}" for at, path in hidden]
    lines += [f"mkdir -p {name}; mount -t tmpfs -o mode=755 tmpfs {name}" for name in map(_quoted, covered)]
    lines += [f"mkdir -p {path}; mount --bind $own/{at} {path}" for at, path in hidden]
    lines += [f"ln -s {_quoted(sys.prefix)} /opt/joulebook", "ln -s /opt/joulebook/bin/joulebook /usr/local/bin/"]
    return "\n".join(lines)


def _quoted(path):
    return shlex.quote(str(path))
