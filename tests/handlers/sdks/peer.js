// The JavaScript SDK's Kafka binding. "write" prints records, and "read" parses those on stdin.
// The SDK has no Kafka client, so the test carries the records, byte for byte.
import { json } from "node:stream/consumers";
import { CloudEvent, Kafka } from "cloudevents";

if (process.argv[2] === "write") {
  const records = ["binary", "structured"].map((mode) => {
    const data = { invoice: `javascript-${mode}`, note: "é😀" };
    const attributes = { source: "/javascript", datacontenttype: "application/json" };
    const { headers, value } = Kafka[mode](new CloudEvent({ type: "invoice.paid", data, ...attributes }));
    return { headers, value: typeof value === "string" ? value : JSON.stringify(value) };
  });
  console.log(JSON.stringify(records));
} else {
  const events = (await json(process.stdin)).map((record) => Kafka.toEvent(record));
  for (const event of events) event.validate();
  console.log(JSON.stringify(events.map(({ id, type, data }) => ({ id, type, data }))));
}
