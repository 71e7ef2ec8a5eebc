"""Private brokers, a faulty network and certificates for the tests and the benchmarks."""

from tests.support.certificates import Certificates
from tests.support.install import MissingBroker
from tests.support.mosquitto import Mosquitto
from tests.support.other_mqtt import Aedes, Nats
from tests.support.ports import free_port
from tests.support.postgres import Database, PgBouncer, Postgres
from tests.support.process import Process
from tests.support.proton_broker import ProtonBroker
from tests.support.proxy import Proxy
from tests.support.rabbitmq import RabbitCluster, RabbitMQ, VirtualHost
from tests.support.waiting import wait_until

__all__ = [
    "Aedes",
    "Certificates",
    "Database",
    "MissingBroker",
    "Mosquitto",
    "Nats",
    "PgBouncer",
    "Postgres",
    "Process",
    "ProtonBroker",
    "Proxy",
    "RabbitCluster",
    "RabbitMQ",
    "VirtualHost",
    "free_port",
    "wait_until",
]
