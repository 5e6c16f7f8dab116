/** The boxes and wires of a model: its structure from the file, and all else from the compiler. */

import type { Check, Facts, Fault } from "../api";
import { type Catalogue, type Choice, slotOp } from "../model/catalogue";
import type { NodeAt, Socket } from "../model/edits";
import type { ModelFile } from "../model/file";
import { portsOf } from "../model/ports";
import {
  inputNames,
  isReference,
  nodeNames,
  nodePath,
  outputOf,
  type Scope,
  sourceOf,
} from "../model/scopes";
import { at, type Data, entries, isMapping, type Path } from "../yaml/data";
import type { Keys } from "../yaml/splices";
import { shown } from "../yaml/syntax";

/** Where a wire can end. */
export interface Inlet {
  key: string;
  value: Data;
  required: boolean;
  socket: Socket;
  /** Of the tensor that it gets, if that is known. */
  type: string;
}

export interface Box extends NodeAt {
  /** The path that the compiler knows it by, without the numbers of a repeat's passes. */
  id: string;
  kind: "input" | "node" | "outputs";
  /** Where it is written. */
  path: Keys;
  op: string;
  slot?: string | undefined;
  choice?: Choice | undefined;
  /** Of a repeat's passes. */
  count?: string | undefined;
  facts: Facts | undefined;
  faults: Fault[];
  /** Those of the nodes inside it, while it is folded. */
  faultsInside: Fault[];
  inlets: Inlet[];
  outlets: string[];
  /** The graph that it opens to. */
  inner?: Scope | undefined;
  /** That graph, while it is open. */
  contents?: Outline;
}

export interface Wire {
  id: string;
  source: Box;
  outlet: string;
  target: Box;
  inlet: Inlet;
  reference: string;
}

export interface Outline {
  boxes: Box[];
  wires: Wire[];
}

export interface Sources {
  file: ModelFile;
  catalogue: Catalogue;
  check: Check;
  /** The ids of the nodes that are open. */
  open: ReadonlySet<string>;
}

export function childId(parent: string, name: string): string {
  return parent ? `${parent}.${name}` : name;
}

export function outline(sources: Sources, scope: Scope = [], parent = ""): Outline {
  const { file, check } = sources;
  const plain = (kind: Box["kind"], name: string, path: Keys): Box => {
    const id = childId(parent, name);
    const facts = check.nodes && Object.hasOwn(check.nodes, id) ? check.nodes[id] : undefined;
    // What is wrong with the YAML's form is placed where it is written, and has no node.
    const isHere = (fault: Fault) =>
      fault.nodes.includes(id) || `${fault.place}.`.startsWith(`model.${path.join(".")}.`);
    const faults = check.faults.filter(isHere);
    const empty = { op: "", inputs: [], faultsInside: [], inlets: [], outlets: [] };
    return { ...empty, id, kind, scope, name, parent, path, facts, faults };
  };
  const inputs = inputNames(file, scope).map((name) =>
    plain("input", name, scope.length ? [...scope, "inputs"] : ["inputs", name]),
  );
  const nodes = nodeNames(file, scope).map((name) =>
    node(sources, plain("node", name, nodePath(scope, name))),
  );
  const outputs = plain("outputs", ":outputs", scope.length ? [...scope, "output"] : ["outputs"]);
  const given = scope.length ? outputOf(file, scope) : (file.get(["outputs"]) ?? {});
  outputs.inlets = leaves(given, []).map(([output, value]) => ({
    key: output.join(".") || "output",
    value,
    required: true,
    socket: { scope, output },
    type: "",
  }));
  const named = new Map([...inputs, ...nodes].map((box) => [box.name, box]));
  const boxes = [...named.values(), outputs];
  const wires = boxes.flatMap((target) =>
    target.inlets.flatMap((inlet) => wire(named, target, inlet)),
  );
  for (const box of named.values()) box.outlets = outletsOf(box, wires);
  return { boxes, wires };
}

function node(sources: Sources, box: Box): Box {
  const { file, catalogue, check, open } = sources;
  const written = file.get(box.path);
  const slot = shown(at(written, ["slot"])) || undefined;
  const spelt = slot ? slotOp(file, slot) : shown(at(written, ["op"]));
  const op = (spelt.includes("$") && box.facts?.op) || spelt;
  const choice = catalogue.find(op);
  const inner = innerScope(file, box, choice);
  const repeats = op === "control.repeat" && inner;
  const count = repeats
    ? (box.facts?.values.count ?? shown(at(written, ["config", "count"])))
    : undefined;
  const result: Box = { ...box, op, slot, choice, inner, count, inputs: choice?.inputs ?? [] };
  result.inlets = portsOf(result.inputs, at(written, ["in"])).map((port) => ({
    key: port.key,
    value: port.value,
    required: port.input.required,
    socket: { node: result, port: port.key },
    type: "",
  }));
  if (inner && open.has(box.id)) result.contents = outline(sources, inner, box.id);
  else {
    const isInside = (fault: Fault) => fault.nodes.some((id) => id.startsWith(`${box.id}.`));
    result.faultsInside = check.faults.filter(isInside);
  }
  return result;
}

function innerScope(file: ModelFile, box: Box, choice: Choice | undefined): Scope | undefined {
  if (choice?.kind === "definition") return ["definitions", choice.id];
  const key = choice?.config.find(({ type }) => type.startsWith("graph"))?.name;
  if (!key) return undefined;
  const path = [...box.path, "config", key];
  if (file.get([...path, "graph"])) return path;
  const spelt = shown(file.get([...path, "op"]) ?? file.get(path));
  const name = file.get(["definitions", spelt]) ? spelt : box.facts?.bodies[key];
  return name && file.get(["definitions", name]) ? ["definitions", name] : undefined;
}

function leaves(data: Data, path: Path): [Path, Data][] {
  if (Array.isArray(data)) return data.flatMap((part, index) => leaves(part, [...path, index]));
  if (!isMapping(data)) return [[path, data]];
  return entries(data).flatMap(([key, part]) => leaves(part, [...path, key]));
}

function wire(named: ReadonlyMap<string, Box>, target: Box, inlet: Inlet): Wire[] {
  const reference = inlet.value;
  const source = isReference(reference) && named.get(sourceOf(reference));
  if (!source) return [];
  const [picked = "", ...deeper] = reference.split(".").slice(1);
  const outlet = (/^\d+$/.test(picked) && outputNames(source)[Number(picked)]) || picked;
  inlet.type = typeOf(source, [outlet, ...deeper].join("."));
  return [{ id: `${target.id} ${inlet.key}`, source, outlet, target, inlet, reference }];
}

function outputNames(box: Box): string[] {
  return [...new Set(Object.keys(box.facts?.outputs ?? {}).map(sourceOf))];
}

function outletsOf(box: Box, wires: readonly Wire[]): string[] {
  const used = wires.filter(({ source }) => source === box).map(({ outlet }) => outlet);
  const outlets = [...new Set([...outputNames(box), ...used])];
  return outlets.length ? outlets : [""];
}

function typeOf(box: Box, output: string): string {
  const parts = Object.entries(box.facts?.outputs ?? {}).filter(
    ([name]) => !output || `${name}.`.startsWith(`${output}.`),
  );
  const [first] = parts;
  if (first?.[0] === output) return first[1];
  return first ? `{${parts.map(([name]) => name.split(".").at(-1)).join(", ")}}` : "";
}

/** With all that is inside the open ones. */
export function flattened({ boxes, wires }: Outline): Outline {
  const inside = boxes.flatMap(({ contents }) => (contents ? [flattened(contents)] : []));
  return {
    boxes: [...boxes, ...inside.flatMap((each) => each.boxes)],
    wires: [...wires, ...inside.flatMap((each) => each.wires)],
  };
}
