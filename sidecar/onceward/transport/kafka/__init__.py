"""Kafka: intake, the outbox's publisher, dead letters and the topics themselves."""

from onceward.transport.kafka.check import check_kafka
from onceward.transport.kafka.consumer import Consumer
from onceward.transport.kafka.dead import DeadTopic
from onceward.transport.kafka.producer import Producer
from onceward.transport.kafka.publisher import KafkaPublisher
from onceward.transport.kafka.reader import read_partition
from onceward.transport.kafka.topics import ensure_topics

__all__ = [
    "Consumer",
    "DeadTopic",
    "KafkaPublisher",
    "Producer",
    "check_kafka",
    "ensure_topics",
    "read_partition",
]
