"""A real Kafka broker, started by the project's own script."""

import contextlib
import json
import os
import subprocess
import uuid
from pathlib import Path

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    NewTopic,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from support.certificates import Authority
from support.identity import AUDIENCE, ISSUER, Signer
from support.install import install
from support.waiting import eventually, free_ports

SCRIPT = Path(__file__).parents[2] / "scripts" / "kafka"
USER, PASSWORD = "reader", "correct-horse-battery"
SECURITY = "org.apache.kafka.common.security"


class Broker:
    """It has a plain listener, and three with TLS: `secure_address` takes passwords,
    `token_address` the tokens of `signer`, and `mutual_address` the certificates of `authority`."""

    def __init__(self, directory):
        install("kafka")
        self.directory = directory
        self.port, self.controller_port, *ports = free_ports(5)
        self.address, self.secure_address, self.token_address, self.mutual_address = (
            f"127.0.0.1:{port}" for port in [self.port, *ports]
        )
        self.signer, self.authority = Signer(), Authority(directory)
        self.key_set = directory / "keys.json"
        self.key_set.write_text(json.dumps(self.signer.key_set()))
        self.certificate = directory / "certificate.pem"
        listeners = (
            f"PLAINTEXT://{self.address},SASL_SSL://{self.secure_address},"
            f"TOKEN://{self.token_address},MUTUAL://{self.mutual_address},"
            f"CONTROLLER://127.0.0.1:{self.controller_port}"
        )
        properties = {
            "listeners": listeners,
            "advertised.listeners": listeners,
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,TOKEN:SASL_SSL,MUTUAL:SSL,CONTROLLER:PLAINTEXT"
            ),
            "auto.create.topics.enable": "false",
            "group.min.session.timeout.ms": "1000",
            "group.consumer.min.heartbeat.interval.ms": "300",
            "group.consumer.heartbeat.interval.ms": "300",
            "group.consumer.min.session.timeout.ms": "3000",
            "group.consumer.session.timeout.ms": "3000",
            "log.cleaner.backoff.ms": "200",
            "ssl.keystore.location": self.make_keystore(),
            "ssl.keystore.password": PASSWORD,
            "ssl.keystore.type": "PKCS12",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                f'{SECURITY}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
            ),
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.mutual.ssl.truststore.type": "PEM",
            "listener.name.mutual.ssl.truststore.location": self.authority.certificate,
            "listener.name.token.sasl.enabled.mechanisms": "OAUTHBEARER",
        }
        for key, value in self.token_properties().items():
            properties[f"listener.name.token.oauthbearer.{key}"] = value
        for bits in (256, 512):
            key = f"listener.name.sasl_ssl.scram-sha-{bits}.sasl.jaas.config"
            properties[key] = f"{SECURITY}.scram.ScramLoginModule required;"
        lines = (f"{key}={value}\n" for key, value in properties.items())
        (directory / "extra.properties").write_text("".join(lines))

    def token_properties(self):
        module = f"{SECURITY}.oauthbearer.OAuthBearer"
        return {
            "sasl.jaas.config": f"{module}LoginModule required;",
            "sasl.server.callback.handler.class": f"{module}ValidatorCallbackHandler",
            "sasl.oauthbearer.jwks.endpoint.url": self.key_set.as_uri(),
            "sasl.oauthbearer.expected.issuer": ISSUER,
            "sasl.oauthbearer.expected.audience": AUDIENCE,
            "sasl.oauthbearer.clock.skew.seconds": 0,
            # Without a limit, a connection would outlive its token.
            "connections.max.reauth.ms": 3_600_000,
        }

    def make_keystore(self):
        store = self.directory / "broker.p12"
        keytool = ["keytool", "-keystore", store, "-storepass", PASSWORD, "-alias", "broker"]
        for arguments in (
            ["-genkeypair", "-keyalg", "EC", "-dname", "CN=127.0.0.1", "-ext", "san=ip:127.0.0.1"],
            ["-exportcert", "-rfc", "-file", self.certificate],
        ):
            subprocess.run(keytool + arguments, check=True, capture_output=True)
        return store

    def client_config(self, **more):
        return {"bootstrap.servers": self.address, "log_level": 0} | more

    def start(self):
        command = [SCRIPT, self.directory, str(self.port), str(self.controller_port)]
        allowed = f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={self.key_set.as_uri()}"
        env = os.environ | {"JDK_JAVA_OPTIONS": allowed}
        with open(self.directory / "output", "a") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
        self.admin = AdminClient(self.client_config())
        eventually(self.answers, 180)

    def answers(self):
        assert self.process.poll() is None, (self.directory / "output").read_text()
        try:
            return self.admin.list_topics(timeout=1).brokers
        except KafkaException:
            return False

    def stop(self):
        self.process.terminate()
        self.process.wait(120)

    def cut(self, sizes):
        """What an unclean election does: a leader with a higher epoch has only so many bytes of
        each topic in `sizes`."""
        self.stop()
        try:
            for topic, size in sizes.items():
                os.truncate(topic.segment(), size)
                # The broker builds these again from the records that are left.
                for path in list(topic.segment().parent.iterdir()):
                    if path.suffix in (".index", ".timeindex", ".snapshot"):
                        path.unlink()
        finally:
            self.start()

    def add_scram_user(self, mechanism):
        info = ScramCredentialInfo(ScramMechanism[mechanism.replace("-", "_")], 4096)
        change = UserScramCredentialUpsertion(USER, info, PASSWORD.encode())
        self.admin.alter_user_scram_credentials([change])[USER].result()

    def shares(self, group):
        """How many partitions each member of a consumer group has."""
        described = self.admin.describe_consumer_groups([group])[group].result()
        return [len(member.assignment.topic_partitions) for member in described.members]

    def topic(self, partitions=1, name=None, config=None, node=1):
        return Topic(self, name or f"topic-{uuid.uuid4().hex[:8]}", partitions, config or {}, node)

    @contextlib.contextmanager
    def second_node(self, directory):
        """Adds a broker to the cluster for a while, and gives its id."""
        [port] = free_ports(1)
        lines = ["process.roles=broker", "node.id=2"]
        lines += [f"{kind}listeners=PLAINTEXT://127.0.0.1:{port}" for kind in ("", "advertised.")]
        (directory / "extra.properties").write_text("\n".join(lines) + "\n")
        command = [SCRIPT, directory, str(port), str(self.controller_port)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            eventually(lambda: 2 in (self.answers() or ()), 180)
            yield 2
        finally:
            process.terminate()
            process.wait(120)
            # A client takes any one broker for the controller, and goes on waiting for it.
            eventually(lambda: list(self.answers() or ()) == [1])
            self.admin = AdminClient(self.client_config())


class Topic:
    def __init__(self, broker, name, partitions, config, node):
        self.broker, self.name, self.partitions, self.config = broker, name, partitions, config
        self.node = node
        self.create()

    def create(self):
        wanted = NewTopic(
            self.name,
            self.partitions,
            replica_assignment=[[self.node]] * self.partitions,
            config=self.config,
        )
        self.broker.admin.create_topics([wanted])[self.name].result()
        self.await_partitions(self.partitions)

    def recreate(self):
        self.broker.admin.delete_topics([self.name])[self.name].result()
        self.await_partitions(0)
        self.create()

    def segment(self):
        """The file that holds the records of the first partition."""
        [only] = (self.broker.directory / "log" / f"{self.name}-0").glob("*.log")
        return only

    def await_partitions(self, count):
        def partitions():
            found = self.broker.admin.list_topics(timeout=10).topics.get(self.name)
            return len(found.partitions) if found else 0

        eventually(lambda: partitions() == count)

    def producer(self, **config):
        return Producer(self.broker.client_config(**{"enable.idempotence": True} | config))

    def send(self, values, keys=None, producer=None, **options):
        """Dictionaries go as JSON; bytes and None as they are. `options` are for every record,
        such as `partition`, `timestamp` or `headers=[(name, value)]`."""
        producer, failures = self.producer() if producer is None else producer, []
        for index, value in enumerate(values):
            value = json.dumps(value) if isinstance(value, dict) else value
            key = keys[index] if keys else None
            if len(producer) > 50_000:
                producer.flush()
            producer.produce(
                self.name,
                value,
                key,
                on_delivery=lambda error, _: error and failures.append(error),
                **options,
            )
        assert producer.flush(120) == 0
        assert failures == []

    def send_ids(self, ids, **options):
        self.send((b'{"id":%d,"v":"v%d"}' % (n, n) for n in ids), **options)

    def send_transaction(self, ids, commits=True):
        """Its marker takes one more offset."""
        producer = self.producer(**{"transactional.id": f"{self.name}-{uuid.uuid4()}"})
        producer.init_transactions()
        producer.begin_transaction()
        self.send_ids(ids, producer=producer)
        if commits:
            producer.commit_transaction()
        else:
            producer.abort_transaction()

    def offsets(self):
        """Those that hold a record in the first partition."""
        config = {"group.id": "probe", "enable.auto.commit": False}
        reader = Consumer(self.broker.client_config(**config))
        reader.assign([TopicPartition(self.name, 0, 0)])
        found = [message.offset() for message in reader.consume(20, timeout=1)]
        reader.close()
        return found

    def definition(self, properties=None, **settings):
        """What `source` says, as the body of a request."""
        short = {"session.timeout.ms": 2000, "heartbeat.interval.ms": 300}
        plain = {"brokers": self.broker.address, "topic": self.name, "table": "t"}
        return plain | settings | {"properties": short | (properties or {})}

    def source(self, settings="", properties="", table="t"):
        """A `[[kafka]]` section. Its short session spares the tests a wait after each kill."""
        return f"""
            [[kafka]]
            brokers = "{self.broker.address}"
            topic = "{self.name}"
            table = "{table}"
            {settings}
            [kafka.properties]
            "session.timeout.ms" = 2000
            "heartbeat.interval.ms" = 300
            {properties}
        """
