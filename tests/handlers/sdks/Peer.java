import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.ObjectMapper;
import io.cloudevents.CloudEvent;
import io.cloudevents.core.builder.CloudEventBuilder;
import io.cloudevents.kafka.CloudEventDeserializer;
import io.cloudevents.kafka.CloudEventSerializer;
import java.net.URI;
import java.time.Duration;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Writes two actions with the Java SDK, then prints receipts: Peer HOST:PORT NAMESPACE COUNT. */
public class Peer {
  public static void main(String[] args) throws Exception {
    write(args[0], args[1] + ".actions", "BINARY");
    write(args[0], args[1] + ".actions", "STRUCTURED");
    read(args[0], args[1] + ".outbox", Integer.parseInt(args[2]));
  }

  static void write(String broker, String topic, String mode) throws Exception {
    String invoice = "java-" + mode.toLowerCase();
    String data = "{\"invoice\": \"" + invoice + "\", \"note\": \"\u00e9\ud83d\ude00\"}";
    CloudEvent event =
        CloudEventBuilder.v1()
            .withId(invoice)
            .withSource(URI.create("/java"))
            .withType("invoice.paid")
            .withTime(OffsetDateTime.now().withNano(123_456_789))
            .withExtension("actionversion", 2)
            .withData("application/json", data.getBytes(UTF_8))
            .build();
    Map<String, Object> settings =
        Map.of(
            "bootstrap.servers", broker,
            "key.serializer", StringSerializer.class,
            "value.serializer", CloudEventSerializer.class,
            "cloudevents.serializer.encoding", mode,
            "cloudevents.serializer.event_format", "application/cloudevents+json");
    try (var producer = new KafkaProducer<String, CloudEvent>(settings)) {
      producer.send(new ProducerRecord<>(topic, event)).get();
    }
  }

  static void read(String broker, String topic, int count) throws Exception {
    var json = new ObjectMapper();
    List<Object> receipts = new ArrayList<>();
    Map<String, Object> settings =
        Map.of(
            "bootstrap.servers", broker,
            "auto.offset.reset", "earliest",
            "isolation.level", "read_committed",
            "key.deserializer", StringDeserializer.class,
            "value.deserializer", CloudEventDeserializer.class);
    try (var consumer = new KafkaConsumer<String, CloudEvent>(settings)) {
      consumer.assign(
          consumer.partitionsFor(topic).stream()
              .map(it -> new TopicPartition(topic, it.partition()))
              .toList());
      for (int polls = 0; polls < 600 && receipts.size() < count; polls++) {
        for (var record : consumer.poll(Duration.ofMillis(100))) {
          CloudEvent event = record.value();
          if (event.getType().equals("onceward.receipt")) {
            var data = json.readTree(event.getData().toBytes());
            receipts.add(Map.of("id", event.getId(), "type", event.getType(), "data", data));
          }
        }
      }
    }
    System.out.write(json.writeValueAsBytes(receipts));
    System.out.flush();
  }
}
