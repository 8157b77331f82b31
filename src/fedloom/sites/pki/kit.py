"""A kit: the folder with which a site, or the server, proves who it is. docs/how-to/sites.md lists its files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from filelock import FileLock, Timeout
from nacl.public import PrivateKey, PublicKey
from pydantic import BaseModel, Field, ValidationError

from fedloom.errors import FedloomError
from fedloom.privacy.channel import Keyring
from fedloom.runs.files import PRIVATE_FILE, atomic_write, make_private_folder, wrap_io_errors
from fedloom.sites.pki.permissions import protect

SERVER = "server"
CARD, ROOT, CERTIFICATE, TLS_KEY, LETTER_KEY = "kit.json", "root.crt", "tls.crt", "tls.key", "letters.key"
POLICY, JOURNAL, LEDGER = "policy.toml", "journal.jsonl", "ledger.jsonl"
_CONTENTS = (CARD, ROOT, CERTIFICATE, TLS_KEY, LETTER_KEY, POLICY, JOURNAL, LEDGER, "last-run.json", "state", "runs")
_WARNING_DAYS = 30

Stored = TypeVar("Stored", bound=BaseModel)


class Member(BaseModel):
    identity: str  # its certificate's common name. It is new with each certificate, so an old one opens no door
    key: str = Field(pattern="^[0-9a-f]{64}$")  # the public key by which other sites know its letters


class Card(BaseModel):
    """All of a kit that is not a key or a certificate."""

    format: Literal[1] = 1
    federation: str
    host: str
    port: int
    name: str
    sites: dict[str, Member]


@dataclass(frozen=True)
class Kit:
    path: Path
    card: Card

    @property
    def address(self) -> str:
        return f"{self.card.host}:{self.card.port}"

    def keyring(self) -> Keyring:
        pinned = {name: PublicKey(bytes.fromhex(member.key)) for name, member in self.card.sites.items()}
        return Keyring(self.card.name, PrivateKey(bytes.fromhex((self.path / LETTER_KEY).read_text())), pinned)

    def cautions(self) -> list[str]:
        """It refuses a certificate that has run out."""
        ends = x509.load_pem_x509_certificate((self.path / CERTIFICATE).read_bytes()).not_valid_after_utc
        remedy = f"The coordinator renews it with `fedloom provision --renew {self.card.name}`."
        if (days := (ends - datetime.now(UTC)).days) < 0:
            raise FedloomError(f"The certificate in {self.path} ran out on {ends:%Y-%m-%d}. {remedy}")
        return [f"The certificate in {self.path} runs out on {ends:%Y-%m-%d}. {remedy}"] * (days < _WARNING_DAYS)

    @contextmanager
    def held(self) -> Iterator[None]:
        # The last holder's processes may still be ending.
        lock = FileLock(self.path / ".lock", timeout=2, mode=PRIVATE_FILE)
        with wrap_io_errors(self.path):
            try:
                lock.acquire()
            except Timeout:
                raise FedloomError(f"Another process is using the kit {self.path}. Wait for it, or stop it.") from None
        try:
            yield
        finally:
            lock.release()


def require_flare() -> None:
    if not find_spec("nvflare"):
        raise FedloomError(
            "Real sites need NVIDIA FLARE. In your clone of fedloom, run `pip install '.[sites]'`. "
            f"If you were sent a wheel, run `pip install './fedloom-{version('fedloom')}-py3-none-any.whl[sites]'`."
        )


def open_kit(location: str | os.PathLike[str], *, is_server: bool) -> Kit:
    path = Path(location).absolute()
    if not (path / CARD).is_file():
        raise FedloomError(f"{path} holds no kit: it has no {CARD}. Name one of the folders that `provision` wrote.")
    kit = Kit(path, read(Card, path / CARD))
    if (kit.card.name == SERVER) != is_server:
        whose, command = ("the server's", "serve") if not is_server else (f"that of the site {kit.card.name!r}", "join")
        raise FedloomError(f"The kit {path} is {whose}. Use it with `fedloom {command}`.")
    for name in (ROOT, CERTIFICATE, TLS_KEY, *[LETTER_KEY] * (not is_server)):
        if not (path / name).is_file():
            raise FedloomError(f"The kit {path} lacks {name}. Put the site's own keys and the signed files together.")
    protect(path, [path / name for name in _CONTENTS])
    if not _belong_together(path):
        raise FedloomError(f"In {path}, {TLS_KEY}, {CERTIFICATE} and {ROOT} are not of one kit. Copy them again.")
    return kit


def _belong_together(path: Path) -> bool:
    try:
        root, own = (x509.load_pem_x509_certificate((path / name).read_bytes()) for name in (ROOT, CERTIFICATE))
        own.verify_directly_issued_by(root)
        return load_pem_private_key((path / TLS_KEY).read_bytes(), None).public_key() == own.public_key()
    except OSError as error:
        raise FedloomError(f"Cannot read {error.filename}: {error.strerror}. Use the kit as its owner.") from None
    except (ValueError, TypeError, InvalidSignature):
        return False


def read(schema: type[Stored], path: Path, fault: str = "is not what `provision` wrote. Copy it again") -> Stored:
    try:
        return schema.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise FedloomError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        if isinstance(error, ValidationError) and error.errors()[0]["loc"] == ("format",):
            raise FedloomError(f"{path} has a format that this fedloom does not read. Upgrade fedloom.") from None
        raise FedloomError(f"{path} {fault}.") from None


def store(path: Path, content: bytes | BaseModel) -> None:
    """Write a file of a kit. Only the owner can read it, or any folder that is made for it."""
    with wrap_io_errors(path):
        make_private_folder(path.parent)
        with atomic_write(path) as partial:
            partial.write_bytes(content if isinstance(content, bytes) else content.model_dump_json(indent=1).encode())
