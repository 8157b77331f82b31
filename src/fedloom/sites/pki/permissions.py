"""Keep a kit to its owner, also after a copy that has lost its permissions."""

import logging
import os
import shlex
import stat
from collections.abc import Iterable
from pathlib import Path

from fedloom.errors import FedloomError, quoted_list
from fedloom.runs.files import wrap_io_errors

logger = logging.getLogger(__name__)

_OTHERS_ANY = stat.S_IRWXG | stat.S_IRWXO
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_OTHERS_ENTER = stat.S_IXGRP | stat.S_IXOTH


def protect(kit: Path, contents: Iterable[Path]) -> None:
    """Refuse a kit that other accounts can change, and make private the `contents` that they can only read.

    New permissions would not undo a change to the policy or the journal, so there the owner must look first.
    The folder itself is never changed, since it may be the user's working directory.
    """
    present = [path for path in contents if path.exists()]
    _refuse_if_writable(kit, present)
    exposed = [path for path in present if _has_any(path, _OTHERS_ANY) and _must_be_private(path)]
    if not exposed:
        return
    for path in exposed:
        with wrap_io_errors(path):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_OTHERS_ANY)
    names = quoted_list((path.name for path in exposed), 12)
    message = f"In the kit {kit}, {names} can now be read by the owner alone."
    if any(path.suffix == ".key" for path in exposed):
        message += " If another account may have read the keys, have the coordinator replace them."
    logger.warning(message)


def _refuse_if_writable(kit: Path, present: list[Path]) -> None:
    to_fix = []
    if any(_has_any(path, _OTHERS_WRITE) for path in _reachable_by_others(kit, present)):
        to_fix.append(kit)
    # A private folder protects all that is in it, but not a file elsewhere that a link leads to.
    to_fix += [path for path in present if path.is_symlink() and _has_any(path, _OTHERS_WRITE)]
    if to_fix:
        command = shlex.join(["chmod", "go-rwx", *map(str, to_fix)])
        raise FedloomError(
            f"Other accounts can change the kit {kit}. Run `{command}`, and check that nobody has changed its "
            "kit.json or, at a site, its policy.toml or journal.jsonl. It needs a disk that keeps permissions."
        )


def _reachable_by_others(kit: Path, present: list[Path]) -> list[Path]:
    """Return the kit's folder, and whatever in it is not behind a private folder."""
    if not _has_any(kit, _OTHERS_ENTER):
        return [kit]
    reachable = [kit, *present]
    for path in present:
        if path.is_dir() and _has_any(path, _OTHERS_ENTER):
            reachable += [inner for inner in path.rglob("*") if inner.exists()]
    return reachable


def _must_be_private(path: Path) -> bool:
    """Return False for a file that is managed elsewhere, such as a policy that root owns, unless it is a key."""
    if path.suffix == ".key":
        return True
    return not path.is_symlink() and path.stat().st_uid == os.geteuid()


def _has_any(path: Path, permissions: int) -> bool:
    return bool(path.stat().st_mode & permissions)
