/** A graph in the file, and the references between its nodes. */

import { at, type Data, isMapping, keys, mapValues } from "../yaml/data";
import type { Keys } from "../yaml/splices";
import { Refusal } from "../yaml/syntax";
import type { ModelFile } from "./file";

/** The path of the mapping that has the `graph`. The model's own is empty. */
export type Scope = Keys;
export type Redirect = (reference: string) => string;

export function nodePath(scope: Scope, name: string): Keys {
  return [...scope, "graph", name];
}

export function nodeNames(file: ModelFile, scope: Scope): string[] {
  return keys(file.get([...scope, "graph"]));
}

export function inputNames(file: ModelFile, scope: Scope): string[] {
  const declared = file.get([...scope, "inputs"]);
  if (!scope.length) return keys(declared);
  return Array.isArray(declared) ? declared.map(String) : ["x"];
}

/** A definition's: as it says, or else its last node. */
export function outputOf(file: ModelFile, scope: Scope): Data {
  return file.get([...scope, "output"]) ?? nodeNames(file, scope).at(-1) ?? null;
}

export function withOutput(file: ModelFile, scope: Scope, output: Data): ModelFile {
  return output === outputOf(file, scope) ? file : file.set([...scope, "output"], output);
}

/** `node` or `node.output`, rather than a constant or an expression. */
export function isReference(value: Data | undefined): value is string {
  return typeof value === "string" && !value.includes("$");
}

export function sourceOf(reference: string): string {
  return reference.split(".")[0] as string;
}

export function referencesIn(data: Data | undefined): string[] {
  if (Array.isArray(data) || isMapping(data)) return Object.values(data).flatMap(referencesIn);
  return isReference(data) ? [data] : [];
}

export function redirected(data: Data, redirect: Redirect): Data {
  if (Array.isArray(data)) return data.map((part) => redirected(part, redirect));
  if (isMapping(data)) return mapValues(data, (part) => redirected(part, redirect));
  return isReference(data) ? redirect(data) : data;
}

/** Sends what reads the node `from` to `to`, and to the same one of its outputs. */
export function renaming(names: ReadonlyMap<string, string>): Redirect {
  return (reference) => {
    const source = sourceOf(reference);
    return (names.get(source) ?? source) + reference.slice(source.length);
  };
}

/**
 * Finishes a change to a graph's nodes, by redirecting its references.
 *
 * A definition keeps the output that it had `before`, even if its last node is now another.
 */
export function rewired(
  before: ModelFile,
  after: ModelFile,
  scope: Scope,
  redirect: Redirect = (reference) => reference,
): ModelFile {
  const places = nodeNames(after, scope).map((name) => [...nodePath(scope, name), "in"]);
  for (const section of scope.length ? [] : ["outputs", "body_outputs"]) {
    places.push(...keys(after.get([section])).map((name) => [section, name]));
  }
  let file = after;
  for (const path of places) {
    const references = file.get(path);
    if (references !== undefined) file = file.set(path, redirected(references, redirect));
  }
  const output = scope.length ? redirected(outputOf(before, scope), redirect) : null;
  return output === null ? file : withOutput(file, scope, output);
}

function isTaken(file: ModelFile, scope: Scope, name: string): boolean {
  // Also the name of a template's node that was deleted, which would bring its keys back.
  const isNode = at(file.data, nodePath(scope, name)) !== undefined;
  return isNode || inputNames(file, scope).includes(name);
}

export function freshName(file: ModelFile, scope: Scope, wanted: string): string {
  const stem = wanted.replace(/[^\w-]/g, "_");
  let name = stem;
  for (let count = 2; isTaken(file, scope, name); count++) {
    name = `${stem.replace(/_\d+$/, "")}_${count}`;
  }
  return name;
}

export function checkName(name: string): void {
  if (!/^[A-Za-z_][\w-]*$/.test(name)) {
    throw new Refusal("A name starts with a letter, and has only letters, digits, _ and -.");
  }
}

export function checkFree(file: ModelFile, scope: Scope, name: string): void {
  checkName(name);
  if (isTaken(file, scope, name)) throw new Refusal(`This graph has a ${name} already.`);
}
