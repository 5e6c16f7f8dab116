/** Changes to YAML as splices of its text, so that every other byte stays as it was. */

import { isMap, isNode, isScalar, isSeq, type Node, type Pair, type YAMLMap } from "yaml";
import { at, type Data, isMapping, type Mapping, same, withValue } from "./data";
import { inline, parse } from "./syntax";

export type Keys = readonly string[];
/** Where a new key goes: after this one, first if null, and last if undefined. */
export type After = string | null | undefined;

const SECTIONS = ["inputs", "definitions", "graph", "tie", "outputs"];

export function setAt(text: string, path: Keys, value: Data, after?: After): string {
  const { document, data } = parse(text);
  if (!isMap(document.contents)) {
    const top = path.slice(0, 1);
    const pair = pairText(text, top, withValue(undefined, path.slice(1), value));
    return `${text}${text && !text.endsWith("\n") ? "\n" : ""}${pair}\n`;
  }
  // Below an alias or a missing key, the whole value is written out.
  let depth = path.length;
  while (!mapAt(text, path.slice(0, depth - 1))) depth--;
  const keys = path.slice(0, depth);
  const [old, map] = [at(data, keys), mapAt(text, keys.slice(0, -1)) as YAMLMap];
  const whole = withValue(old, path.slice(depth), value);
  const pair = pairOf(map, keys.at(-1));
  if (!pair) return inserted(text, map, keys, whole, depth === path.length ? after : undefined);
  return same(old, whole) ? text : replaced(text, map, pair, keys, whole);
}

export function removeAt(text: string, path: Keys): string {
  const map = mapAt(text, path.slice(0, -1));
  const pair = map && pairOf(map, path.at(-1));
  // It comes from an anchor, which other keys share.
  if (!pair) return at(parse(text).data, path) === undefined ? text : setAt(text, path, null);
  if (map.items.length === 1 && path.length > 1) return setAt(text, path.slice(0, -1), {});
  const [start, end] = [startOf(pair.key), pairEnd(text, pair)];
  if (!map.flow) return splice(text, lineStart(text, start), lineEnd(text, end) + 1, "");
  const index = map.items.indexOf(pair);
  const [previous, next] = [map.items[index - 1], map.items[index + 1]];
  if (previous) return splice(text, pairEnd(text, previous), end, "");
  return splice(text, start, next ? startOf(next.key) : end, "");
}

/** Undefined unless the key is written at that very place. */
export function renameAt(text: string, path: Keys, name: string): string | undefined {
  const pair = pairAt(text, path);
  return pair && splice(text, startOf(pair.key), endOf(text, pair.key), inline(name));
}

/** Gives the entry at `to` the lines of the equal one at `from`, with their comments and style. */
export function copyLines(text: string, from: Keys, to: Keys): string {
  const [source, target] = [from, to].map((path) =>
    mapAt(text, path.slice(0, -1))?.flow ? undefined : pairAt(text, path),
  );
  if (!source || !target) return text;
  const span = (pair: Pair) => [startOf(pair.key), lineEnd(text, pairEnd(text, pair))] as const;
  const lines = text.slice(...span(source));
  if (/(^|[\s[{])[&*]\w/.test(lines)) return text; // An alias must follow its anchor.
  const moved = lines.replaceAll(`\n${indentOf(text, source)}`, `\n${indentOf(text, target)}`);
  return splice(text, ...span(target), moved);
}

/** The first and the last line of an entry, counted from 0. */
export function linesOf(text: string, path: Keys): [number, number] | undefined {
  const pair = pairAt(text, path);
  const line = (offset: number) => text.slice(0, offset).split("\n").length - 1;
  return pair && [line(startOf(pair.key)), line(pairEnd(text, pair))];
}

function replaced(text: string, map: YAMLMap, pair: Pair, path: Keys, value: Data): string {
  const [node, old] = [pair.value, at(parse(text).data, path)];
  if (isMap(node) && hasKeys(old) && hasKeys(value)) {
    const gone = Object.keys(old).filter((key) => !Object.hasOwn(value, key));
    let result = text;
    for (const [key, part] of Object.entries(value)) {
      if (!same(at(old, [key]), part)) result = setAt(result, [...path, key], part);
    }
    return gone.reduce((rest, key) => removeAt(rest, [...path, key]), result);
  }
  if (isSeq(node) && Array.isArray(value) && value.length === node.items.length) {
    return value.reduceRight<string>((result, part, index) => {
      const item = node.items[index];
      if (same(at(old, [index]), part)) return result;
      return splice(result, startOf(item), endOf(text, item), inline(part));
    }, text);
  }
  const end = pairEnd(text, pair);
  if (isSeq(node) && !node.flow && Array.isArray(value) && value.length) {
    const indent = " ".repeat(startOf(node) - lineStart(text, startOf(node)));
    const items = value.map((item) => `- ${inline(item)}`);
    return splice(text, startOf(node), end, items.join(`\n${indent}`));
  }
  const wasInline = isWritten(node) && !((isMap(node) || isSeq(node)) && !node.flow);
  if (wasInline && (map.flow || !isBlock(path, value))) {
    return splice(text, startOf(node), end, inline(value));
  }
  const lines = map.flow ? flowPair(path, value) : pairText(text, path, value);
  return splice(text, startOf(pair.key), end, indented(lines, indentOf(text, pair)).trimStart());
}

function inserted(text: string, map: YAMLMap, path: Keys, value: Data, after: After): string {
  const [first, last] = [map.items[0], map.items.at(-1)];
  if (!first || !last) {
    const inside = startOf(map) + 1;
    if (path.length === 1) return splice(text, inside, inside, flowPair(path, value));
    return setAt(text, path.slice(0, -1), withValue({}, path.slice(-1), value));
  }
  const previous = after === null ? undefined : (pairOf(map, after) ?? last);
  if (map.flow) {
    const [pair, place] = [
      flowPair(path, value),
      previous ? pairEnd(text, previous) : startOf(first.key),
    ];
    return splice(text, place, place, previous ? `, ${pair}` : `${pair}, `);
  }
  const lines = indented(pairText(text, path, value), indentOf(text, first));
  const gap = path.length === 1 && isBlock(path, value) ? "\n" : "";
  const place = previous
    ? lineEnd(text, pairEnd(text, previous))
    : lineStart(text, startOf(first.key));
  return splice(text, place, place, previous ? `\n${gap}${lines}` : `${lines}\n`);
}

/** The templates' style: a line for each node, input and output, and brackets within a line. */
function isBlock(path: Keys, value: Data): boolean {
  const isSection = path.length === 1 && SECTIONS.includes(path[0] as string);
  const isDefinition = path[0] === "definitions" && (path.length === 2 || path.at(-1) === "graph");
  return (isSection || isDefinition) && hasKeys(value);
}

function pairText(text: string, path: Keys, value: Data): string {
  if (!isBlock(path, value) || !isMapping(value)) return flowPair(path, value);
  const step = /^ +(?=[^\s#])/m.exec(text)?.[0] ?? "  ";
  const parts = Object.entries(value).map(([key, part]) => pairText(text, [...path, key], part));
  return `${inline(path.at(-1) as string)}:\n${indented(parts.join("\n"), step)}`;
}

function flowPair(path: Keys, value: Data): string {
  return `${inline(path.at(-1) as string)}: ${inline(value)}`;
}

function hasKeys(data: Data | undefined): data is Mapping {
  return isMapping(data) && Object.keys(data).length > 0;
}

function mapAt(text: string, path: Keys): YAMLMap | undefined {
  const node = path.length ? pairAt(text, path)?.value : parse(text).document.contents;
  return isMap(node) ? node : undefined;
}

function pairAt(text: string, path: Keys): Pair | undefined {
  const map = mapAt(text, path.slice(0, -1));
  return map && pairOf(map, path.at(-1));
}

function pairOf(map: YAMLMap, key: string | undefined): Pair | undefined {
  return map.items.find((pair) => isScalar(pair.key) && pair.key.source === key);
}

function isWritten(node: unknown): node is Node {
  return isNode(node) && !!node.range && node.range[0] < node.range[1];
}

function startOf(node: unknown): number {
  return (node as Node).range?.[0] ?? 0;
}

/** Before any comment. The parser's own end of a block takes in the comments that follow it. */
function endOf(text: string, node: unknown): number {
  if (isMap(node) && !node.flow) return pairEnd(text, node.items.at(-1) as Pair);
  if (isSeq(node) && !node.flow) return endOf(text, node.items.at(-1));
  return text.slice(0, (node as Node).range?.[1]).trimEnd().length;
}

function pairEnd(text: string, pair: Pair): number {
  if (isWritten(pair.value)) return endOf(text, pair.value);
  const keyEnd = endOf(text, pair.key);
  return keyEnd + (/^ *:/.exec(text.slice(keyEnd))?.[0].length ?? 0);
}

function lineStart(text: string, offset: number): number {
  return text.slice(0, offset).lastIndexOf("\n") + 1;
}

function lineEnd(text: string, offset: number): number {
  return `${text}\n`.indexOf("\n", offset);
}

function indentOf(text: string, pair: Pair): string {
  return " ".repeat(startOf(pair.key) - lineStart(text, startOf(pair.key)));
}

function indented(lines: string, indent: string): string {
  return lines.replace(/^/gm, indent);
}

function splice(text: string, start: number, end: number, insert: string): string {
  return text.slice(0, start) + insert + text.slice(end);
}
