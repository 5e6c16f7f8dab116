/** A node's `in`, which is one value, a list or a mapping, as a row of ports and back. */

import type { Input } from "../api";
import { at, type Data, isMapping, keys, type Mapping } from "../yaml/data";

export interface Port {
  /** Unique within its node. */
  key: string;
  input: Input;
  value: Data;
}

/** Inputs that the op does not declare have ports too, so that they can be taken off. */
export function portsOf(declared: readonly Input[], given: Data | undefined): Port[] {
  const positional = isMapping(given) ? [] : listOf(given);
  const names = new Set(declared.map((input) => input.name));
  const strays = keys(given).filter((name) => !names.has(name));
  const inputs = [...declared, ...strays.map((name) => ({ name, required: false, byName: true }))];
  const ports = inputs.flatMap((input: Input): Port[] => {
    const named = isMapping(given) ? at(given, [input.name]) : undefined;
    if (!input.many) {
      const value = isMapping(given) || input.byName ? named : positional.shift();
      return [{ key: input.name, input, value: value ?? null }];
    }
    const values = isMapping(given) ? listOf(named) : positional.splice(0);
    return [...values, null].map((value, index) => ({
      key: `${input.name} ${index + 1}`,
      input,
      value,
    }));
  });
  const extra = positional.map((value, index) => {
    const key = `input ${ports.length + index + 1}`;
    return { key, input: { name: key, required: false }, value };
  });
  return [...ports, ...extra];
}

/** By name if it was so `before` or has to be, and otherwise by position. */
export function inputsFrom(ports: readonly Port[], before: Data | undefined): Data {
  const used = ports.filter((port) => port.value !== null);
  if (isMapping(before) || used.some((port) => port.input.byName)) {
    const named: Mapping = {};
    for (const { input, value } of used) {
      named[input.name] = input.many ? [...listOf(at(named, [input.name])), value] : value;
    }
    return named;
  }
  const last = ports.findLastIndex((port) => port.value !== null);
  const kept = ports.slice(0, last + 1).filter((port) => port.value !== null || !port.input.many);
  const values = kept.map((port) => port.value);
  const [only] = values;
  return values.length === 1 && only !== undefined && !Array.isArray(only) ? only : values;
}

function listOf(data: Data | undefined): Data[] {
  if (data === undefined || data === null) return [];
  return Array.isArray(data) ? [...data] : [data];
}
