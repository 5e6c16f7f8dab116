/** Makes a definition of some nodes, and puts one use of it in their place. */

import { at, isMapping, type Mapping, mapValues, same } from "../yaml/data";
import { Refusal } from "../yaml/syntax";
import { moveTies, type NodeAt } from "./edits";
import type { ModelFile } from "./file";
import {
  checkFree,
  nodeNames,
  nodePath,
  outputOf,
  referencesIn,
  renaming,
  rewired,
  type Scope,
  sourceOf,
  withOutput,
} from "./scopes";

export function groupNodes(file: ModelFile, nodes: readonly NodeAt[], name: string): ModelFile {
  const scope = nodes[0]?.scope ?? [];
  const members = nodeNames(file, scope).filter((each) => nodes.some((node) => node.name === each));
  if (!members.includes(name)) checkFree(file, scope, name);
  if (members.includes(name) || at(file.data, ["definitions", name]) !== undefined) {
    throw new Refusal(`${name} is taken.`);
  }
  const inputs = inputsOf(file, scope, members);
  const outputs = outputsOf(file, scope, members);
  // A definition sees the model's settings, but not those of the definition that uses it.
  const local = localSettings(file, scope);
  const inner = ["definitions", name];

  const use: Mapping = { op: name };
  const definition: Mapping = {};
  const sources = [...inputs.keys()];
  if (sources.length) use.in = sources.length === 1 ? (sources[0] as string) : sources;
  if (!same([...inputs.values()], ["x"])) definition.inputs = [...inputs.values()];
  if (Object.keys(local).length) {
    use.config = mapValues(local, (_, key) => `$${key}`);
    definition.config = mapValues(local, () => null);
  }
  let result = withDefinition(file, scope, name, { ...definition, graph: {} });
  result = result.set(nodePath(scope, name), use, members.at(-1));
  for (const member of members) {
    result = result.move(nodePath(scope, member), nodePath(inner, member));
  }
  result = rewired(result, result, inner, (reference) => inputs.get(reference) ?? reference);
  const [only] = outputs.length === 1 ? outputs : [];
  result = withOutput(result, inner, only ?? Object.fromEntries(outputs.map((key) => [key, key])));
  const outside = new Map(outputs.map((output) => [output, only ? name : `${name}.${output}`]));
  result = rewired(file, result, scope, renaming(outside));
  return nodes.reduce((tied, node) => moveTies(tied, node, `${name}.${node.name}`), result);
}

/** The name of the definition's input for each reference that leads out of the group. */
function inputsOf(file: ModelFile, scope: Scope, members: string[]): Map<string, string> {
  const read = members.flatMap((name) => referencesIn(file.get([...nodePath(scope, name), "in"])));
  const outside = new Set(read.filter((reference) => !members.includes(sourceOf(reference))));
  const names = new Map<string, string>();
  for (const reference of outside) {
    let name = outside.size === 1 ? "x" : reference.replace(/\W/g, "_");
    while (members.includes(name) || [...names.values()].includes(name)) name += "_";
    names.set(reference, name);
  }
  return names;
}

/** The members that the rest of the graph reads, or else the last. */
function outputsOf(file: ModelFile, scope: Scope, members: string[]): string[] {
  const others = nodeNames(file, scope).filter((name) => !members.includes(name));
  const readers = [
    ...others.map((name) => file.get([...nodePath(scope, name), "in"])),
    ...(scope.length
      ? [outputOf(file, scope)]
      : [file.get(["outputs"]), file.get(["body_outputs"])]),
  ];
  const read = new Set(readers.flatMap(referencesIn).map(sourceOf));
  const outputs = members.filter((name) => read.has(name));
  return outputs.length ? outputs : members.slice(-1);
}

function localSettings(file: ModelFile, scope: Scope): Mapping {
  const enclosing = scope.map((_, index) => scope.slice(0, index + 1));
  const definitions = enclosing.filter((path) => file.get([...path, "graph"]));
  const configs = definitions.map((path) => file.get([...path, "config"]));
  return Object.assign({}, ...configs.filter(isMapping));
}

/** Written before what uses it, as the templates have theirs. */
function withDefinition(file: ModelFile, scope: Scope, name: string, body: Mapping): ModelFile {
  const before = (section: Mapping, key: string | undefined) => {
    const names = Object.keys(section);
    return key && names.includes(key) ? (names[names.indexOf(key) - 1] ?? null) : undefined;
  };
  const definitions = file.get(["definitions"]);
  if (!isMapping(definitions)) {
    return file.set(["definitions"], { [name]: body }, before(file.data, "graph"));
  }
  const user = scope[0] === "definitions" ? scope[1] : undefined;
  return file.set(["definitions", name], body, before(definitions, user));
}
