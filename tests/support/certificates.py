"""A private certificate authority, and the PEM files that it issues."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


@dataclass
class Identity:
    certificate: Path
    key: Path
    authority: Path


def subject(name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


class Authority:
    def __init__(self, directory, name="authority"):
        self.directory, self.name = directory, name
        self.key = ec.generate_private_key(ec.SECP256R1())
        unused = ["digital_signature", "content_commitment", "key_encipherment", "key_agreement"]
        unused += ["data_encipherment", "crl_sign", "encipher_only", "decipher_only"]
        usage = x509.KeyUsage(key_cert_sign=True, **dict.fromkeys(unused, False))
        self.certificate = self.sign(name, self.key, x509.BasicConstraints(True, None), usage)

    def sign(self, name, key, *extensions):
        now, day, public = datetime.now(UTC), timedelta(days=1), key.public_key()
        builder = x509.CertificateBuilder(
            subject(self.name),
            subject(name),
            public,
            x509.random_serial_number(),
            now - day,
            now + day,
        )
        # Python's strict verification asks for both.
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
        ]
        for extension in [*extensions, *identifiers]:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        path = self.directory / f"{name}.crt"
        path.write_bytes(builder.sign(self.key, hashes.SHA256()).public_bytes(Encoding.PEM))
        return path

    def issue(self, name="server", host=None):
        """The certificate is for 127.0.0.1, unless it is for the DNS name `host`."""
        key, path = ec.generate_private_key(ec.SECP256R1()), self.directory / f"{name}.key"
        path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        holder = x509.DNSName(host) if host else x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        certificate = self.sign(name, key, x509.SubjectAlternativeName([holder]))
        return Identity(certificate, path, self.certificate)
