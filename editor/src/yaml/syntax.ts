/** Reads and writes YAML by the rules of OmegaConf, where `1e-5` is a number and `no` is false. */

import { type Document, parseDocument, type ScalarTag, stringify } from "yaml";
import { type Data, isMapping, Literal } from "./data";

const TRUTH = /[tT]rue|TRUE|[fF]alse|FALSE|[yY]es|YES|[nN]o|NO|[oO]n|ON|[oO]ff|OFF/;
const NUMBER = /[-+]?(\.?\d[\d_]*(\.[\d_]*)?([eE][-+]?\d+)?|0x[\da-fA-F_]+|\.(inf|Inf|nan|NaN))/;

const literal: ScalarTag = {
  tag: "!literal",
  default: true,
  test: new RegExp(`^(${TRUTH.source}|${NUMBER.source})$`),
  resolve: (text) => new Literal(text),
};
const SCHEMA = { schema: "failsafe", customTags: ["null" as const, literal], merge: true };

/** A reason, for the user, why an edit was not made. */
export class Refusal extends Error {}

export interface Parsed {
  text: string;
  document: Document.Parsed;
  data: Data;
}

let latest: Parsed | undefined;

export function parse(text: string): Parsed {
  if (latest?.text === text) return latest;
  const document = parseDocument(text, { ...SCHEMA, prettyErrors: false });
  try {
    if (document.errors[0]) throw document.errors[0];
    latest = { text, document, data: document.toJS() };
    return latest;
  } catch (error) {
    throw new Refusal(`The YAML would not be valid: ${(error as Error).message}`);
  }
}

/** On one line, and fit to stand inside brackets. */
export function inline(data: Data): string {
  if (data === null) return "null";
  if (data instanceof Literal) return data.text;
  if (Array.isArray(data)) return `[${data.map(inline).join(", ")}]`;
  if (isMapping(data)) {
    const pairs = Object.entries(data).map(([key, value]) => `${inline(key)}: ${inline(value)}`);
    return `{${pairs.join(", ")}}`;
  }
  // PyYAML ends a bare word at these, where later versions of YAML read on.
  if (/[?:\n]/.test(data)) return JSON.stringify(data);
  const style = { collectionStyle: "flow", flowCollectionPadding: false, lineWidth: 0 } as const;
  return stringify([data], { ...SCHEMA, ...style }).slice(1, -2);
}

/** What was typed into a field. Text that is not YAML, as many expressions are, is a string. */
export function typed(text: string): Data {
  try {
    const { data } = parse(text);
    const isFlow = /^[[{]/.test(text);
    return (Array.isArray(data) || isMapping(data)) && !isFlow ? text : data;
  } catch {
    return text;
  }
}

/** What a field shows, from which `typed` gives the value back. */
export function shown(data: Data | undefined): string {
  if (data === undefined || data === null) return "";
  return typeof data === "string" && data && typed(data) === data ? data : inline(data);
}
