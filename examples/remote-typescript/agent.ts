// An agent's own effects: take a customer's credits, then deliver a report.
// The ledger is a file that deduplicates nothing, so every repeated send would show in it.
import { appendFileSync, readFileSync } from "node:fs";
import { type Effect, serve, type Step } from "./onceward.js";

interface Order {
  order: string;
  customer: string;
  credits: number;
  report: string;
}

interface Entry {
  key: string;
  kind: string;
  order: string;
  customer: string;
  credits: number;
}

const { AGENT_TOKEN, PORT = "8480", LEDGER = "ledger.jsonl" } = process.env;
if (!AGENT_TOKEN) throw new Error("Set AGENT_TOKEN to the token in the sidecar's configuration.");
const STARTING_CREDITS = 100;
const REPORTS = ["weekly", "monthly"];

appendFileSync(LEDGER, "");
const entries = (): Entry[] =>
  readFileSync(LEDGER, "utf8").split("\n").filter(Boolean).map((line) => JSON.parse(line));

function booking(kind: string, sign: number): Effect<Order> {
  return {
    async send({ key, data: { order, customer, credits } }) {
      const entry: Entry = { key, kind, order, customer, credits: sign * credits };
      appendFileSync(LEDGER, `${JSON.stringify(entry)}\n`, { flush: true });
      return { outcome: "applied", result: entry };
    },
    lookup: async ({ key }) => entries().filter((entry) => entry.key === key),
  };
}

const debit: Step<Order> = {
  ...booking("debit", -1),
  undo: booking("refund", 1),
  async check({ data }) {
    const own = entries().filter((entry) => entry.customer === data.customer);
    const balance = own.reduce((sum, entry) => sum + entry.credits, STARTING_CREDITS);
    return balance >= data.credits
      ? { verdict: "clear", evidence: { balance } }
      : { verdict: "obsolete", reason: "the customer has too few credits" };
  },
};

const delivery = booking("delivery", 0);
const deliver: Step<Order> = {
  ...delivery,
  send: async (call) =>
    REPORTS.includes(call.data.report)
      ? delivery.send(call)
      : { outcome: "rejected", reason: "there is no such report" },
};

serve({ debit, deliver }, AGENT_TOKEN, Number(PORT));
