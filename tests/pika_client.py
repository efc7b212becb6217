"""A client that knows nothing of sendoff: `pika_client.py URL EXCHANGE read COUNT | write`."""

import json
import sys
from typing import Any

import pika
from pika.adapters.blocking_connection import BlockingChannel


def read(channel: BlockingChannel, exchange: str, count: int) -> None:
    """Prints the next messages as JSON, by routing key."""
    queue: str = channel.queue_declare("", exclusive=True).method.queue
    channel.queue_bind(queue, exchange, "#")
    messages: dict[str, dict[str, Any]] = {}
    for method, properties, body in channel.consume(queue, auto_ack=True, inactivity_timeout=100):
        messages[method.routing_key] = {
            "content_type": properties.content_type,
            "headers": properties.headers,
            "body": json.loads(body),
        }
        if len(messages) == count:
            break
    print(json.dumps(messages))


def write(channel: BlockingChannel, exchange: str) -> None:
    """Sends each kind of message twice, and then one without an id."""

    def send(topic: str, body: dict[str, Any], **properties: Any) -> None:
        channel.basic_publish(exchange, topic, json.dumps(body), pika.BasicProperties(**properties), True)

    channel.confirm_delivery()
    envelope = {"schemaVersion": "v1", "id": "py-1", "eventType": "order.placed", "payload": {"n": 0}}
    event = {"specversion": "1.0", "id": "1", "type": "com.example.paid", "subject": "order-7", "data": {"n": 3}}
    for _ in range(2):
        send("envelope", envelope | {"occurredAt": "2027-01-02T10:00:00+01:00"})
        send("by-property", {"n": 1}, message_id="m-1")
        send("by-field.placed", {"order": {"id": 7}})
        send("by-field.paid", {"order": {"id": 7}})
        send("by-function", {"kind": "refund", "n": 2}, headers={"shop": "north"})
        for source in ["/north", "/south"]:
            send("cloud", event | {"source": source}, content_type="application/cloudevents+json; charset=utf-8")
    send("by-property", {"n": 4})


def main(url: str, exchange: str, command: str, count: str = "0") -> None:
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        if command == "read":
            read(connection.channel(), exchange, int(count))
        else:
            write(connection.channel(), exchange)


if __name__ == "__main__":
    main(*sys.argv[1:])
