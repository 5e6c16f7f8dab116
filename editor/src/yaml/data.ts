/** What a YAML file holds, as plain values. */

/** A number or a truth value. It keeps its spelling, since `0.0` and `0` differ to Plait. */
export class Literal {
  constructor(readonly text: string) {}

  toString(): string {
    return this.text;
  }
}

export type Data = null | string | Literal | Data[] | Mapping;
export type Mapping = { [key: string]: Data };
export type Path = readonly (string | number)[];

export function isMapping(data: Data | undefined): data is Mapping {
  return typeof data === "object" && !!data && !Array.isArray(data) && !(data instanceof Literal);
}

export function at(data: Data | undefined, path: Path): Data | undefined {
  let found = data;
  for (const key of path) {
    if (Array.isArray(found)) found = found[Number(key)];
    else found = isMapping(found) && Object.hasOwn(found, key) ? found[key] : undefined;
  }
  return found;
}

/** Of a mapping, without the nulls, which take out what a template had. */
export function entries(data: Data | undefined): [string, Data][] {
  return isMapping(data) ? Object.entries(data).filter(([, value]) => value !== null) : [];
}

export function keys(data: Data | undefined): string[] {
  return entries(data).map(([key]) => key);
}

export function mapValues(mapping: Mapping, change: (value: Data, key: string) => Data): Mapping {
  return Object.fromEntries(Object.entries(mapping).map(([key, x]) => [key, change(x, key)]));
}

/** A copy that has `value` at `path`. */
export function withValue(data: Data | undefined, path: Path, value: Data): Data {
  const [key, ...rest] = path;
  if (key === undefined) return value;
  const inner = withValue(at(data, [key]), rest, value);
  if (Array.isArray(data) && typeof key === "number") return data.with(key, inner);
  return { ...(isMapping(data) ? data : {}), [key]: inner };
}

/** `over` on top of `base`, as Hydra merges a file with its template. */
export function merged(base: Data | undefined, over: Mapping): Mapping {
  const mergedPart = (value: Data, key: string) =>
    isMapping(value) ? merged(at(base, [key]), value) : value;
  return { ...(isMapping(base) ? base : {}), ...mapValues(over, mergedPart) };
}

export function same(a: Data | undefined, b: Data | undefined): boolean {
  return JSON.stringify(a) === JSON.stringify(b);
}
