/** What can be done to a node. Each edit takes a file and gives a new one, and checks no shape. */

import type { Input } from "../api";
import {
  at,
  type Data,
  entries,
  isMapping,
  keys,
  Literal,
  type Mapping,
  type Path,
} from "../yaml/data";
import type { After, Keys } from "../yaml/splices";
import type { Choice } from "./catalogue";
import type { ModelFile } from "./file";
import { inputsFrom, portsOf } from "./ports";
import {
  checkFree,
  freshName,
  isReference,
  nodeNames,
  nodePath,
  outputOf,
  redirected,
  renaming,
  rewired,
  type Scope,
  withOutput,
} from "./scopes";

/** A node in the file. */
export interface NodeAt {
  scope: Scope;
  name: string;
  /** The id of the node whose graph it is in, which begins its parameters' names. */
  parent: string;
  inputs: readonly Input[];
}

/** Where a wire ends: at a node's port, or at a place among its graph's outputs. */
export type Socket = { node: NodeAt; port: string } | { scope: Scope; output: Path };

/** Null disconnects it. */
export function connect(file: ModelFile, socket: Socket, value: Data): ModelFile {
  if ("output" in socket) return connectOutput(file, socket.scope, socket.output, value);
  const path = [...nodePath(socket.node.scope, socket.node.name), "in"];
  const ports = portsOf(socket.node.inputs, file.get(path)).map((port) =>
    port.key === socket.port ? { ...port, value } : port,
  );
  return setInputs(file, path, inputsFrom(ports, file.get(path)));
}

function connectOutput(file: ModelFile, scope: Scope, place: Path, value: Data): ModelFile {
  if (scope.length && !place.length) {
    return value === null ? file.remove([...scope, "output"]) : withOutput(file, scope, value);
  }
  const path = [...scope, scope.length ? "output" : "outputs", ...place];
  const inList = place.some((key) => typeof key === "number");
  return value === null && !inList ? file.remove(path as Keys) : file.set(path, value);
}

function setInputs(file: ModelFile, path: Keys, inputs: Data): ModelFile {
  const isEmpty = Array.isArray(inputs)
    ? !inputs.length
    : isMapping(inputs) && !keys(inputs).length;
  if (isEmpty && !file.inherits(path)) return file.remove(path);
  return file.set(path, inputs, file.get([...path.slice(0, -1), "slot"]) ? "slot" : "op");
}

/** A new node that reads `source`, if there is one, and is written after it. */
export function addNode(
  file: ModelFile,
  scope: Scope,
  choice: Choice,
  source?: string,
): [ModelFile, string] {
  const name = freshName(file, scope, choice.id.split(".").at(-1) as string);
  const node: Mapping = { [choice.kind === "slot" ? "slot" : "op"]: choice.id };
  const [first] = portsOf(choice.inputs, undefined);
  if (source && first) node.in = inputsFrom([{ ...first, value: source }], undefined);
  const added = file.set(nodePath(scope, name), node, placeAfter(file, scope, source));
  return [rewired(file, added, scope), name];
}

export function insertNode(
  file: ModelFile,
  socket: Socket,
  source: string,
  choice: Choice,
): [ModelFile, string] {
  const { scope } = "node" in socket ? socket.node : socket;
  const [added, name] = addNode(file, scope, choice, source);
  const connected = connect(added, socket, name);
  // Adding it last pinned the output, which is now the last node again.
  const output = [...scope, "output"];
  const isNeedless =
    !file.get(output) && outputOf(connected, scope) === nodeNames(added, scope).at(-1);
  return [scope.length && isNeedless ? connected.remove(output) : connected, name];
}

function placeAfter(file: ModelFile, scope: Scope, source: string | undefined): After {
  const names = nodeNames(file, scope);
  if (source === undefined) return scope.length ? (names.at(-2) ?? null) : undefined;
  return names.find((name) => name === source.split(".")[0]) ?? null;
}

/** It keeps the wires, in order, and those keys of the config that the new op has too. */
export function replaceOp(file: ModelFile, node: NodeAt, choice: Choice): ModelFile {
  const path = nodePath(node.scope, node.name);
  const [key, other] = choice.kind === "slot" ? ["slot", "op"] : ["op", "slot"];
  const slot = file.get([...path, "slot"]);
  const fromSlot = typeof slot === "string" && key === "op" ? file.get([slot, "config"]) : null;
  let result = file;
  if (file.get([...path, other])) {
    const [old, isOwn] = [[...path, other], at(file.data, [...path, key]) === undefined];
    result = isOwn ? result.rename(old, key) : result.remove(old);
  }
  result = result.set([...path, key], choice.id);
  for (const [name, value] of [...entries(file.get([...path, "config"])), ...entries(fromSlot)]) {
    const isKnown = choice.config.some((known) => known.name === name);
    result = setConfig(result, path, name, isKnown ? value : null);
  }
  const given = file.get([...path, "in"]);
  if (!isMapping(given)) return result;
  // Those that the new op has a name for stay. The rest take its free inputs, while there are any.
  const isDeclared = (name: string) => choice.inputs.some((input) => input.name === name);
  const free = choice.inputs.map(({ name }) => name).filter((name) => !at(given, [name]));
  const inputs = entries(given).map(([name, value]) => [
    isDeclared(name) ? name : (free.shift() ?? name),
    value,
  ]);
  return setInputs(result, [...path, "in"], Object.fromEntries(inputs));
}

/** `owner` is a node or a slot. Null gives the key its default back. */
export function setConfig(file: ModelFile, owner: Keys, key: string, value: Data): ModelFile {
  const path = [...owner, "config"];
  if (value !== null) return file.set([...path, key], value);
  const result = file.remove([...path, key]);
  return keys(result.get(path)).length || file.inherits(path) ? result : result.remove(path);
}

export function setWhen(file: ModelFile, node: NodeAt, value: Data): ModelFile {
  const path = [...nodePath(node.scope, node.name), "when"];
  if (value === null && !file.inherits(path)) return file.remove(path);
  return file.set(path, value ?? new Literal("true"), "in");
}

export function renameNode(file: ModelFile, node: NodeAt, name: string): ModelFile {
  checkFree(file, node.scope, name);
  const renamed = file.rename(nodePath(node.scope, node.name), name);
  const result = rewired(file, renamed, node.scope, renaming(new Map([[node.name, name]])));
  return moveTies(result, node, name);
}

export function renameInput(file: ModelFile, scope: Scope, old: string, name: string): ModelFile {
  checkFree(file, scope, name);
  const redirect = renaming(new Map([[old, name]]));
  if (scope.length) {
    const inputs = redirected(file.get([...scope, "inputs"]) ?? ["x"], redirect);
    return rewired(file, file.set([...scope, "inputs"], inputs, null), scope, redirect);
  }
  return rewired(file, file.rename(["inputs", old], name), scope, redirect);
}

/** What read the node reads its first input instead, if it has one. */
export function deleteNode(file: ModelFile, node: NodeAt): ModelFile {
  const path = nodePath(node.scope, node.name);
  const first = portsOf(node.inputs, file.get([...path, "in"]))[0]?.value;
  const bypass = (reference: string) =>
    reference === node.name && isReference(first) ? first : reference;
  return rewired(file, file.remove(path), node.scope, bypass);
}

/** Copies of nodes, by their names. Wires among them lead to the copies. */
export function pasteNodes(file: ModelFile, scope: Scope, nodes: Mapping): [ModelFile, string[]] {
  const names = new Map<string, string>();
  let after: After = nodeNames(file, scope).findLast((name) => Object.hasOwn(nodes, name));
  let result = file;
  for (const [old, node] of entries(nodes)) {
    const name = freshName(result, scope, old);
    result = result.set(nodePath(scope, name), node, after);
    names.set(old, name);
    after = name;
  }
  for (const name of names.values()) {
    const path = [...nodePath(scope, name), "in"];
    const inputs = result.get(path);
    if (inputs) result = result.set(path, redirected(inputs, renaming(names)));
  }
  return [rewired(file, result, scope), [...names.values()]];
}

/** A parameter is named by its node's path, with a repeat's pass in it, so ties follow the node. */
export function moveTies(file: ModelFile, node: NodeAt, name: string): ModelFile {
  const literally = (text: string) => text.replace(/[^\w-]/g, "\\$&");
  const scopes = node.parent.split(".").filter(Boolean);
  const prefix = scopes.map((scope) => `${literally(scope)}\\.(?:\\d+\\.)?`).join("");
  const pattern = new RegExp(`((?:^|['"])${prefix})${literally(node.name)}(?=\\.)`, "g");
  const moved = (text: string) => text.replace(pattern, (_, start) => start + name);
  let result = file;
  for (const [key, target] of entries(file.get(["tie"]))) {
    if (typeof target === "string") result = result.set(["tie", key], moved(target));
    if (moved(key) !== key) result = result.rename(["tie", key], moved(key));
  }
  return result;
}
