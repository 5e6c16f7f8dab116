/** What a node can be: an op of the registry, or one of the model's definitions and slots. */

import type { Op } from "../api";
import { at, type Data, entries, isMapping, keys } from "../yaml/data";
import { inline } from "../yaml/syntax";
import type { ModelFile } from "./file";
import { inputNames } from "./scopes";

const SECTIONS = ["defaults", "inputs", "definitions", "graph", "tie", "body_outputs", "outputs"];

export interface Choice extends Op {
  kind: "op" | "definition" | "slot";
}

export class Catalogue {
  /** The model's own first, since a definition hides an op of its name. */
  readonly choices: Choice[];

  constructor(file: ModelFile, ops: readonly Op[]) {
    const definitions = keys(file.get(["definitions"])).map((name) => definition(file, name));
    this.choices = [...definitions, ...ops.map((op) => ({ ...op, kind: "op" as const }))];
    const slots = slotNames(file).map((id): Choice => {
      const op = slotOp(file, id);
      const summary = `The slot that holds ${op}.`;
      return { ...(this.find(op) ?? BLANK), id, aliases: [], own: false, summary, kind: "slot" };
    });
    this.choices.splice(definitions.length, 0, ...slots);
  }

  find(id: string): Choice | undefined {
    const named = (choice: Choice) => choice.id === id || choice.aliases.includes(id);
    return this.choices.find((choice) => choice.kind !== "slot" && named(choice));
  }
}

const BLANK = { aliases: [], doc: "", formula: "", own: false, inputs: [], config: [] };

function definition(file: ModelFile, id: string): Choice {
  const scope = ["definitions", id];
  const config = file.get([...scope, "config"]);
  const summary = `A definition of ${keys(file.get([...scope, "graph"])).join(", ")}.`;
  return {
    ...BLANK,
    id,
    kind: "definition",
    summary,
    doc: summary,
    inputs: inputNames(file, scope).map((name) => ({ name, required: true })),
    config: Object.entries(isMapping(config) ? config : {}).map(([name, value]) => ({
      name,
      type: "any",
      required: false,
      default: inline(value),
      about: "",
    })),
  };
}

/** The top-level keys that `$name` can refer to, slots and null ones included. */
export function settingNames(file: ModelFile): string[] {
  return Object.keys(file.data).filter((key) => !SECTIONS.includes(key));
}

export function slotNames(file: ModelFile): string[] {
  const used = new Set(slotsIn(file.data));
  return settingNames(file).filter((name) => used.has(name) || file.get([name, "op"]));
}

/** As it is written, which may be an expression. */
export function slotOp(file: ModelFile, slot: string): string {
  const op = file.get([slot, "op"]) ?? file.get([slot]);
  return typeof op === "string" ? op : "";
}

/** A slot may be just an op's name. This gives it the form that can hold a config. */
export function withFullSlot(file: ModelFile, slot: string): ModelFile {
  const op = file.get([slot]);
  return typeof op === "string" ? file.set([slot], { op }) : file;
}

function slotsIn(data: Data): Data[] {
  return [at(data, ["slot"]) ?? null, ...entries(data).flatMap(([, part]) => slotsIn(part))];
}
