"""The certificate authority of a federation, and the keys of its members."""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from nacl.public import PrivateKey
from nvflare.lighter.utils import Identity, generate_cert, generate_keys, serialize_cert, serialize_pri_key, x509_name
from pydantic import BaseModel, Field

from fedloom.errors import FedloomError
from fedloom.sites.pki.kit import CARD, CERTIFICATE, LETTER_KEY, ROOT, SERVER, TLS_KEY, Card, Member, read, store
from fedloom.sites.pki.permissions import protect

AUTHORITY, REQUEST = "authority", "request.json"
_ROOT_KEY, _ROOT_DAYS = "root.key", 3650


class SigningRequest(BaseModel):
    """The public halves of a member's keys."""

    format: Literal[1] = 1
    name: str
    csr: str
    key: str = Field(pattern="^[0-9a-f]{64}$")


def make_keys(folder: Path, name: str) -> SigningRequest:
    (tls, _), letters = generate_keys(), PrivateKey.generate()
    store(folder / TLS_KEY, serialize_pri_key(tls))
    if name != SERVER:
        store(folder / LETTER_KEY, bytes(letters).hex().encode())
    csr = x509.CertificateSigningRequestBuilder().subject_name(x509_name(name)).sign(tls, hashes.SHA256())
    text = csr.public_bytes(serialization.Encoding.PEM).decode()
    return SigningRequest(name=name, csr=text, key=bytes(letters.public_key).hex())


def public_key_of(request: SigningRequest) -> Any:
    try:
        csr = x509.load_pem_x509_csr(request.csr.encode())
    except ValueError:
        csr = None
    if not csr or not csr.is_signature_valid or csr.subject != x509_name(request.name):
        raise FedloomError(f"The signing request of {request.name!r} has been changed. Ask the site for it again.")
    return csr.public_key()


@dataclass(frozen=True)
class Authority:
    """It lies in the folder `authority`, beside a folder for each kit."""

    kits: Path
    card: Card

    @staticmethod
    def found(kits: Path, host: str, port: int) -> "Authority":
        card = Card(federation=f"fedloom-{secrets.token_hex(8)}", host=host, port=port, name=AUTHORITY, sites={})
        key, public = generate_keys()
        store(kits / AUTHORITY / _ROOT_KEY, serialize_pri_key(key))
        store(kits / AUTHORITY / ROOT, _certificate(card.federation, public, card.federation, key, _ROOT_DAYS))
        return Authority(kits, card)

    @staticmethod
    def open(kits: Path) -> "Authority":
        home = kits / AUTHORITY
        card = read(Card, home / CARD)
        protect(home, [home / CARD, home / ROOT, home / _ROOT_KEY, *home.glob(f"*.{REQUEST}")])
        return Authority(kits, card)

    def sign(self, request: SigningRequest, days: int) -> None:
        """Write the certificates of a member's kit. Any earlier certificate of a site loses its worth."""
        name, home = request.name, self.kits / AUTHORITY
        identity = SERVER if name == SERVER else f"site-{secrets.token_hex(8)}"
        key = serialization.load_pem_private_key((home / _ROOT_KEY).read_bytes(), None)
        store(
            self.kits / name / CERTIFICATE,
            _certificate(identity, public_key_of(request), self.card.federation, key, days),
        )
        store(self.kits / name / ROOT, (home / ROOT).read_bytes())
        store(home / f"{name}.{REQUEST}", request)
        if name != SERVER:
            self.card.sites[name] = Member(identity=identity, key=request.key)

    def renew(self, name: str, days: int) -> None:
        """For the same keys, which may never have been here."""
        self.sign(read(SigningRequest, self.kits / AUTHORITY / f"{name}.{REQUEST}"), days)

    def publish(self) -> None:
        """Tell every kit who the members are."""
        for name in (SERVER, *self.card.sites, AUTHORITY):
            store(self.kits / name / CARD, self.card.model_copy(update={"name": name}))


def _certificate(subject: str, public_key: Any, issuer: str, key: Any, days: int) -> bytes:
    now = datetime.now(UTC)
    span = {"not_valid_before": now - timedelta(days=1), "not_valid_after": now + timedelta(days=days)}  # clocks differ
    made = generate_cert(Identity(subject), Identity(issuer), key, public_key, ca=subject == issuer, **span)
    return bytes(serialize_cert(made))
