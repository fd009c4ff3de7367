"""Connects to Kafka, keeps its secrets out of logs, and says in plain words why it could not."""

import asyncio
import importlib
import inspect
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest

from onceward.errors import OncewardError, SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.settings.security import read_password, tls_context
from onceward.transport.kafka.internals import (
    client_of,
    keep_to_live_brokers,
    start_without_creating,
)

TOKEN_TIMEOUT_S = 8

# At DEBUG this logger prints whole requests, and a SASL request holds the password or token.
logging.getLogger("aiokafka.conn").addFilter(lambda record: record.levelno > logging.DEBUG)


class TokenHookFailed(KafkaConnectionError):  # type: ignore[misc]
    """A connection error, because any other kind ends aiokafka's background tasks."""


class _TokenHook(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, name: str, extensions: dict[str, str]) -> None:
        module, function = name.split(":")
        try:
            self._hook = getattr(importlib.import_module(module), function)
        except Exception as error:
            raise SetupError(
                f"kafka_token_hook {name} cannot be imported ({type(error).__name__}). "
                "Check the name, and that the module is installed or on PYTHONPATH."
            ) from None
        self._name = name
        self.extensions = extensions.copy

    async def token(self) -> str:
        try:
            async with asyncio.timeout(TOKEN_TIMEOUT_S):
                token = await asyncio.to_thread(self._hook)
                if inspect.isawaitable(token):
                    token = await token
        except Exception as error:
            # Only the type: the text of an identity provider's error can quote credentials.
            problem = f"raised {type(error).__name__}"
        else:
            if isinstance(token, str) and token.strip():
                return token.strip()
            problem = "must return the token as a string"
        raise TokenHookFailed(f"kafka_token_hook {self._name} {problem}")


def connection_options(settings: KafkaSettings) -> dict[str, Any]:
    """Options for any aiokafka client. Files are read anew, so rotated secrets are picked up."""
    if not settings.kafka:
        raise SetupError("No Kafka broker is set. Set kafka to HOST:PORT.")
    protocol = "SSL" if settings.kafka_tls else "PLAINTEXT"
    options: dict[str, Any] = {
        "bootstrap_servers": settings.kafka,
        "client_id": f"onceward-{settings.namespace}",
        "security_protocol": f"SASL_{protocol}" if settings.kafka_sasl else protocol,
    }
    if settings.kafka_tls:
        files = settings.kafka_tls_ca, settings.kafka_tls_cert, settings.kafka_tls_key
        options["ssl_context"] = tls_context("kafka", *files)
    if settings.kafka_sasl:
        options["sasl_mechanism"] = settings.kafka_sasl
    if settings.kafka_token_hook:
        hook = _TokenHook(settings.kafka_token_hook, settings.kafka_sasl_extensions)
        options["sasl_oauth_token_provider"] = hook
    if file := settings.kafka_password_file:
        options["sasl_plain_username"] = settings.kafka_username
        options["sasl_plain_password"] = read_password("kafka_password_file", file)
    return options


REQUEST_TIMEOUT_S = 10
ADMIN_TIMEOUT_S = 45

FAILURES = (errors.KafkaError, OSError, NotImplementedError)
"""What a call to aiokafka raises when the fault is not ours. `TimeoutError` is an `OSError`, and
the last stands for a request of which the broker lacks our version."""

DENIED = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
)

IDEMPOTENT = "IdempotentWrite (kafka-cluster:WriteDataIdempotently on MSK with IAM)"

GROUP_REFUSALS = {
    errors.InvalidSessionTimeoutError: "the broker does not allow this kafka_session_timeout; keep "
    "it within group.min.session.timeout.ms and group.max.session.timeout.ms",
    errors.InconsistentGroupProtocolError: "another program uses the consumer group; choose "
    "another kafka_group",
    errors.FencedInstanceIdError: "another sidecar has this kafka_instance_id; give each its own",
}
_CLAUSES = GROUP_REFUSALS | {
    errors.UnknownTopicOrPartitionError: "the topic does not exist; check the namespace, or start "
    "a sidecar so that it creates the topic",
    errors.MessageSizeTooLargeError: "a record is too large; raise the topic's max.message.bytes",
    errors.CommitFailedError: "the group has rebalanced, so some events will be delivered again",
    errors.UnknownError: "the broker refused it with an unfamiliar code; see the broker's log",
    NotImplementedError: "the broker lacks a version of a request; use Kafka 2.5 to 4",
}


class TurnedAway(SetupError, Unavailable):
    """A broker hangs up on wrong settings. So does a proxy whose broker is down, hence a retry."""


def explain(error: BaseException) -> str:
    """One of aiokafka's errors as a clause for a message."""
    while type(error) is errors.KafkaError and error.__cause__:
        error = error.__cause__
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, errors.ClusterAuthorizationFailedError):
        return f"{error}; grant the cluster's ACLs listed in docs/kafka.md, such as {IDEMPOTENT}"
    if isinstance(error, DENIED):
        return f"{error}; grant the ACLs listed in docs/kafka.md"
    return _CLAUSES.get(type(error)) or str(error).rstrip(".") or type(error).__name__


async def probe(settings: KafkaSettings) -> str:
    """The address of the first broker to let us in.

    aiokafka's own start waits for each in turn, and only says "unable to bootstrap".
    """
    options = connection_options(settings)
    hosts = collect_hosts(options.pop("bootstrap_servers"), randomize=False)
    tries = [asyncio.create_task(_try(settings, host, port, options)) for host, port, _ in hosts]
    problems = []
    try:
        for done in asyncio.as_completed(tries):
            if isinstance(outcome := await done, str):
                return outcome
            problems.append(outcome)
    finally:
        for task in tries:
            task.cancel()
    raise next((p for p in problems if isinstance(p, SetupError)), problems[0])


async def _try(
    settings: KafkaSettings, host: str, port: int, options: dict[str, Any]
) -> OncewardError | str:
    where = f"Kafka at {host}:{port}"
    for pause_s in (0, 0.5):  # A broker that is going down also hangs up, but only once.
        await asyncio.sleep(pause_s)
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_S):
                connection = await create_conn(host, port, **options)
                try:
                    answer = await connection.send(MetadataRequest([]))
                finally:
                    connection.close()
        except TokenHookFailed as error:
            return SetupError(f"{error.args[0]}. Call it by hand to see why.")
        except ssl.SSLCertVerificationError as error:
            return SetupError(
                f"The certificate of {where} is not trusted: {error.verify_message.rstrip('.')}. "
                "Set kafka_tls_ca to its CA, and use a host name that the certificate lists."
            )
        except errors.SaslAuthenticationFailed:
            return SetupError(f"{where} refused the credentials. Check {_credentials(settings)}.")
        except (errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError):
            return SetupError(
                f"{where} does not offer SASL {settings.kafka_sasl}. "
                "Set kafka_sasl to what that listener offers."
            )
        except (errors.KafkaError, ssl.SSLError, ConnectionResetError, BrokenPipeError):
            continue
        except (OSError, UnicodeError) as error:
            unknown = isinstance(error, socket.gaierror | UnicodeError)
            refused = isinstance(error, ConnectionRefusedError)
            why = "unknown host" if unknown else "connection refused" if refused else explain(error)
            return Unavailable(
                f"Cannot reach {where}: {why}. Start the broker, or correct the setting kafka."
            )
        else:
            # A port that is forwarded from this machine leads to brokers on others.
            if exposure := settings.kafka_exposure(broker[1] for broker in answer.brokers):
                return SetupError(f"{where} names a broker on another machine: {exposure}.")
            # aiokafka takes a refused token for success. The broker then answers with nothing.
            if answer.brokers:
                return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return TurnedAway(
        f"{where} turned the connection away. Check that it is a running Kafka listener, and that "
        f"it agrees with kafka_tls ({'on' if settings.kafka_tls else 'off'}), "
        f"kafka_sasl ({settings.kafka_sasl or 'unset'}) and {_credentials(settings)}."
    )


def _credentials(settings: KafkaSettings) -> str:
    if settings.kafka_token_hook:
        return "the token from kafka_token_hook, and kafka_sasl_extensions"
    return "kafka_username and kafka_password_file" if settings.kafka_sasl else "kafka_tls_cert"


async def start(settings: KafkaSettings, client: Any) -> None:
    """Start an aiokafka client. If it cannot connect, raise the reason."""
    # A refused token would not fail the start, only hang it. And the start asks any listed broker.
    if settings.kafka_token_hook or settings.kafka_local_only:
        await probe(settings)
    try:
        await start_without_creating(client)
    except errors.KafkaConnectionError:
        await probe(settings)
        raise


@asynccontextmanager
async def administer(settings: KafkaSettings) -> AsyncIterator[AIOKafkaAdminClient]:
    """An admin client for a short job. Failures leave as `SetupError` or `Unavailable`."""
    options = connection_options(settings) | {"bootstrap_servers": await probe(settings)}
    admin = AIOKafkaAdminClient(**options, request_timeout_ms=2 * REQUEST_TIMEOUT_S * 1000)
    try:
        async with asyncio.timeout(ADMIN_TIMEOUT_S):
            await admin.start()
            await keep_to_live_brokers(client_of(admin))
            yield admin
    except DENIED as error:
        raise SetupError(f"Kafka refused a request: {explain(error)}.") from None
    except errors.NodeNotReadyError:
        brokers = sorted(f"{b.host}:{b.port}" for b in client_of(admin).cluster.brokers())
        raise Unavailable(
            f"Kafka at {settings.kafka} names its brokers {', '.join(brokers)}, and one cannot be "
            "reached from here. Start it, or correct its advertised.listeners."
        ) from None
    except FAILURES as error:
        raise Unavailable(f"Kafka at {settings.kafka} failed: {explain(error)}.") from None
    finally:
        await admin.close()
