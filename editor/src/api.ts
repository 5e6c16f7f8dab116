/** The server's routes (services/editor/server.py), and what they give. */

export interface Document {
  name: string;
  /** Null for a packaged template, which is saved as a copy. */
  path: string | null;
  readOnly: boolean;
  exists: boolean;
  text: string;
  revision: string;
}

export interface Input {
  name: string;
  required: boolean;
  many?: boolean;
  byName?: boolean;
}

export interface ConfigKey {
  name: string;
  type: string;
  required: boolean;
  default: string;
  about: string;
}

export interface Op {
  id: string;
  aliases: string[];
  summary: string;
  doc: string;
  formula: string;
  /** Whether the user declared it. */
  own: boolean;
  inputs: Input[];
  config: ConfigKey[];
}

export interface Fault {
  /** The ids of the nodes that meet it. */
  nodes: string[];
  place: string;
  message: string;
  hint: string;
}

export type Cost = "parameters" | "flops" | "memory";

/** What the compiler made of one node. */
export interface Facts {
  op: string | null;
  bypassed: boolean;
  /** The definition that each graph in its config names. */
  bodies: Record<string, string>;
  values: Record<string, string>;
  /** Types, by dotted name. A lone output's name is empty. */
  outputs: Record<string, string>;
  costs: Record<Cost, { amount: number; text: string; share: number }> | null;
}

export interface Totals {
  parameters: number;
  estimated: boolean;
  flops: string;
  unit: string;
  rows: number;
  peak: string;
  room: { size: string; used: number } | null;
  conditions: string;
  sections: Record<string, Record<string, string>>;
  caveats: string[];
}

/** A draft's mistakes decide how much of this there is. */
export interface Check {
  faults: Fault[];
  plan: string;
  precision?: string;
  /** The texts of the templates that it inherits, the oldest first. */
  parents?: string[];
  nodes?: Record<string, Facts>;
  settings?: Record<string, string>;
  totals?: Totals;
  run?: { line: string; note: string };
  /** The kinds of the edits, such as a LoRA, that a trained model has beside its YAML. */
  edits?: string[];
}

export interface Conditions {
  gpu_memory?: number | undefined;
  precision?: string | undefined;
  rows?: number | undefined;
}

export class ChangedOnDisk extends Error {}

async function call<Reply>(route: string, body?: object): Promise<Reply> {
  const request = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`api/${route}`, request).catch(() => undefined);
  if (!response?.headers.get("Content-Type")?.includes("json")) {
    throw new Error("The plait edit that served this page does not answer.");
  }
  const reply = await response.json();
  if (response.ok) return reply;
  throw response.status === 409 ? new ChangedOnDisk(reply.error) : new Error(reply.error);
}

export const server = {
  ops: () => call<Op[]>("ops"),
  document: () => call<Document>("document"),
  check: (text: string, conditions: Conditions) => call<Check>("check", { text, conditions }),
  save: (text: string, revision: string, name?: string) =>
    call<Document>("save", { text, revision, name }),
};
