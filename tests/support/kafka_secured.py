"""A broker with ACLs and a listener for each way in: TLS, MTLS, SASL (over TLS) and BARE SASL."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.kafka_server import KafkaServer

PASSWORD = "correct-horse-battery"
"""Of the super user `admin`, of `sidecar`, which starts with no rights, and of locked.key."""
SESSION_MS = 2000
"""After which the SASL listener wants a connection to authenticate again."""


def secured_kafka(directory: Path) -> KafkaServer:
    """Not yet started. It writes ca.pem, client.pem, client.key, locked.key and password."""
    _write_certificates(directory)
    (directory / "password").write_text(PASSWORD + "\n")
    modules = "org.apache.kafka.common.security"
    plain = (
        f"{modules}.plain.PlainLoginModule required "
        f'user_admin="{PASSWORD}" user_sidecar="{PASSWORD}";'
    )
    scram = f"{modules}.scram.ScramLoginModule required;"
    return KafkaServer(
        directory,
        listeners={"TLS": "SSL", "MTLS": "SSL", "SASL": "SASL_SSL", "BARE": "SASL_PLAINTEXT"},
        format_options=[
            f"--add-scram=SCRAM-SHA-{bits}=[name=admin,password={PASSWORD}]" for bits in (256, 512)
        ],
        properties={
            "auto.create.topics.enable": "true",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:admin;User:CN=client",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": directory / "broker.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": directory / "ca.pem",
            "listener.name.mtls.ssl.client.auth": "required",
            "listener.name.bare.sasl.enabled.mechanisms": "PLAIN",
            "listener.name.bare.plain.sasl.jaas.config": plain,
            "listener.name.sasl.sasl.enabled.mechanisms": (
                "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER"
            ),
            "listener.name.sasl.plain.sasl.jaas.config": plain,
            "listener.name.sasl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl.scram-sha-512.sasl.jaas.config": scram,
            "listener.name.sasl.oauthbearer.sasl.jaas.config": (
                f"{modules}.oauthbearer.OAuthBearerLoginModule required "
                'unsecuredLoginStringClaim_sub="admin";'
            ),
            "listener.name.sasl.oauthbearer.connections.max.reauth.ms": SESSION_MS,
        },
    )


def _write_certificates(directory: Path) -> None:
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "broker", "client")}
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(keys["ca"].public_key())
    for name, key in keys.items():
        is_ca = name == "ca"
        certificate = (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string("CN=ca"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - day)
            .not_valid_after(now + day)
            .add_extension(x509.BasicConstraints(is_ca, None), critical=True)
            .add_extension(x509.KeyUsage(True, *[False] * 4, is_ca, *[False] * 3), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(signer, critical=False)
            .add_extension(x509.SubjectAlternativeName([loopback]), critical=False)
            .sign(keys["ca"], hashes.SHA256())
            .public_bytes(pem)
        )
        if name == "broker":
            certificate = key.private_bytes(pem, pkcs8, serialization.NoEncryption()) + certificate
        (directory / f"{name}.pem").write_bytes(certificate)
    locked = serialization.BestAvailableEncryption(PASSWORD.encode())
    for name, encryption in (("locked", locked), ("client", serialization.NoEncryption())):
        (directory / f"{name}.key").write_bytes(
            keys["client"].private_bytes(pem, pkcs8, encryption)
        )
