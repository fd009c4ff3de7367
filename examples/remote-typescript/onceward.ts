// The serving side of Onceward's remote protocol. Copy this file into your own agent.
import { createHash, timingSafeEqual } from "node:crypto";
import { createServer, type IncomingMessage, type Server } from "node:http";
import { json } from "node:stream/consumers";

export interface ReadCall<Data> {
  /** The external key. Store it with the effect, so that a lookup can find it. */
  key: string;
  action: { id: string; type: string; key: string; scope: string };
  step: string;
  data: Data;
  /** The results of the earlier steps, by name. */
  results: Record<string, unknown>;
  /** In an undo: the result that is to be undone. */
  result: unknown;
}

export interface SendCall<Data> extends ReadCall<Data> {
  send: number;
  deadline: string;
}

/** Answer not_applied or rejected only with proof. When in doubt, throw. */
export type SendReply =
  | { outcome: "applied"; result?: unknown }
  | { outcome: "not_applied" | "rejected"; reason?: string; retry_after?: number }
  | { outcome: "accepted"; reason?: string };

export type CheckReply =
  | { verdict: "clear"; evidence?: unknown }
  | { verdict: "stale"; dependency: string; reason?: string; repair?: { type: string; data?: unknown } }
  | { verdict: "obsolete"; reason: string };

export interface Effect<Data> {
  send(call: SendCall<Data>): Promise<SendReply>;
  /** Everything that exists under call.key. Throw if you cannot tell. */
  lookup?(call: ReadCall<Data>): Promise<unknown[]>;
}

export interface Step<Data> extends Effect<Data> {
  check?(call: ReadCall<Data>): Promise<CheckReply>;
  undo?: Effect<Data>;
}

export function serve<Data>(steps: Record<string, Step<Data>>, token: string, port: number): Server {
  async function answer(request: IncomingMessage): Promise<[number, unknown]> {
    if (!timingSafeEqual(digest(request.headers.authorization ?? ""), digest(`Bearer ${token}`))) {
      return [401, { error: "the token is wrong" }];
    }
    const [, name = "", undo, verb] = /^\/([\w-]+)(\/undo)?\/(\w+)$/.exec(request.url ?? "") ?? [];
    const step = request.method === "POST" && Object.hasOwn(steps, name) ? steps[name] : undefined;
    const effect: Step<Data> | undefined = undo ? step?.undo : step;
    const call = (await json(request)) as SendCall<Data>;

    if (effect && verb === "send") {
      // After its deadline the sidecar may look, find nothing and send again.
      const inTime = Date.now() < Date.parse(call.deadline);
      return [200, inTime ? await effect.send(call) : { outcome: "not_applied", reason: "too late" }];
    }
    if (effect?.lookup && verb === "lookup") return [200, { matches: await effect.lookup(call) }];
    if (effect?.check && verb === "check") return [200, await effect.check(call)];
    return [404, { error: "no such endpoint" }];
  }

  return createServer(async (request, response) => {
    const [status, body] = await answer(request).catch((error) => [500, { error: `${error}` }] as const);
    response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(body));
  }).listen(port, "127.0.0.1");
}

function digest(text: string): Buffer {
  return createHash("sha256").update(text).digest();
}
